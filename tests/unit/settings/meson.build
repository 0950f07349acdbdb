test('settings',
  executable('test-settings', 'test_ini_file.c', 'test_settings.c', dependencies: [stack_internal_dep, criterion]),
)
