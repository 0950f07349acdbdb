test('checkpoint', executable('test-checkpoint',
  files('cluster.c', 'test_damage.c', 'test_incremental.c', 'test_restore.c', 'test_row_options.c', 'test_snapshot.c', 'test_stream.c')
    + store_test_sources,
  include_directories: store_test_include,
  c_args: '-DFIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures'),
  dependencies: [ps_internal_dep, stack_internal_dep, criterion],
), timeout: 120)
