test('base', executable('test-base', 'test_log.c', 'test_slices.c', dependencies: [stack_internal_dep, criterion]), suite: 'unit')
