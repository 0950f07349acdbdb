test('train', executable('test-train',
  files('test_libsvm.c') + train_reader_sources,
  include_directories: train_include,
  dependencies: [stack_internal_dep, zlib, libm, criterion],
))
