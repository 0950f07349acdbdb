test('inspect', executable('test-inspect', 'test_inspect.c', dependencies: [engine_internal_dep, criterion]))
