store_test_include = include_directories('.')
store_test_sources = files('tables.c')

test('store', executable('test-store',
  files('test_dense.c', 'test_headroom.c', 'test_heap.c', 'test_kernels.c', 'test_row_life.c', 'test_sparse.c',
    'test_storage.c', 'test_table_spec.c')
    + store_test_sources,
  dependencies: [ps_internal_dep, stack_internal_dep, criterion],
), timeout: 120)
