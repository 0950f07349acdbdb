test('standby', executable('test-standby', 'standby.c', dependencies: [criterion, stack_internal_dep]))
test('progress', executable('test-progress', 'progress.c', dependencies: [criterion, tillite_dep, threads]), timeout: 120)
