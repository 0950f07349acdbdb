test('rc', executable('test-rc', files('containers.c'), dependencies: [criterion, stack_internal_dep]))
