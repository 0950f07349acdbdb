compiled_examples = ['handlers.c', 'ps_lite_sum.cc', 'push_pull.c', 'rdma_write.c']
foreach source : compiled_examples
  executable(source.split('.')[0], source, dependencies: tillite_ps_dep, build_by_default: get_option('tests'))
endforeach

install_data(compiled_examples + ['ddp.py', 'embedding.py', 'movielens.py', 'movielens_ratings.py', 'tables.py'],
  install_dir: get_option('datadir') / 'doc' / 'tillite' / 'examples',
)
