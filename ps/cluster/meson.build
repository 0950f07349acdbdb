ps_sources += files(
  'drain.c', 'message.c', 'sockets.c',
  'launch/launcher.c', 'launch/plan.c',
  'member/background.c', 'member/calls.c', 'member/connection.c', 'member/control.c', 'member/core.c',
  'member/incoming.c', 'member/join.c', 'member/mail.c', 'member/member.c', 'member/reports.c', 'member/requests.c',
  'member/presence.c', 'member/rejoin.c', 'member/tasks.c', 'member/view.c',
  'scheduler/admission.c', 'scheduler/backups.c', 'scheduler/barriers.c', 'scheduler/checkpoint_pause.c',
  'scheduler/checkpoint_triggers.c', 'scheduler/checkpoints.c', 'scheduler/disk.c', 'scheduler/draining.c',
  'scheduler/failover.c', 'scheduler/gathering.c', 'scheduler/map.c', 'scheduler/moves.c', 'scheduler/placement_policy.c',
  'scheduler/presence.c', 'scheduler/readers.c', 'scheduler/resume.c', 'scheduler/scheduler.c', 'scheduler/servers.c',
  'scheduler/recovery.c', 'scheduler/recovery_rebuild.c', 'scheduler/recovery_tables.c', 'scheduler/recovery_views.c',
  'scheduler/serving.c', 'scheduler/startup.c', 'scheduler/states.c', 'scheduler/table_orders.c',
  'scheduler/tables.c', 'scheduler/thread.c', 'scheduler/unreachable.c', 'scheduler/waiters.c', 'scheduler/welcome.c',
)
