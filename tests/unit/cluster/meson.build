test('cluster', executable('test-cluster',
  'rig.c', 'test_message.c', 'test_joining.c', 'test_readers.c', 'test_running.c', 'test_tables.c', 'test_checkpoints.c',
  'test_plan.c', 'test_member.c', 'test_elastic.c',
  'replicated.c', 'test_policy.c', 'test_failover.c', 'test_failover_checkpoints.c', 'test_backups.c', 'test_moves.c',
  'wired.c', 'test_recovery.c', 'test_recovery_sweeps.c',
  dependencies: [criterion, ps_internal_dep, stack_internal_dep],
), timeout: 120)
