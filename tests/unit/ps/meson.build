test('standby', executable('test-standby', 'standby.c',
  dependencies: [criterion, ps_internal_dep, stack_internal_dep],
))
