train_reader_sources = files('examples.c', 'idx.c', 'input.c', 'libsvm.c')
train_network_sources = files('network.c')
train_include = include_directories('.')
zlib = dependency('zlib')

programs += {'tillite-train': {
  'sources': files('main.c', 'options.c', 'run.c', 'train_dense.c', 'train_sparse.c')
    + train_reader_sources + train_network_sources,
  'dependencies': [tillite_ps_dep, zlib, libm],
}}
