train_reader_sources = files('examples.c', 'idx.c', 'input.c', 'libsvm.c')
train_include = include_directories('.')
zlib = dependency('zlib')

programs += {'tillite-train': {
  'sources': files('main.c', 'network.c', 'options.c', 'run.c', 'train_dense.c', 'train_sparse.c')
    + train_reader_sources,
  'dependencies': [tillite_ps_dep, zlib, libm],
}}
