test('verbs', executable('test-verbs', 'fake_nic.c', 'test_transport.c',
  dependencies: [ps_internal_dep, stack_internal_dep, criterion],
))
