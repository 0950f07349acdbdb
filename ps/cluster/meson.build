ps_sources += files(
  'message.c', 'sockets.c',
  'launch/launcher.c', 'launch/plan.c',
  'member/background.c', 'member/calls.c', 'member/connection.c', 'member/join.c', 'member/member.c',
  'scheduler/admission.c', 'scheduler/barriers.c', 'scheduler/checkpoint_pause.c',
  'scheduler/checkpoint_triggers.c', 'scheduler/checkpoints.c', 'scheduler/disk.c', 'scheduler/map.c',
  'scheduler/presence.c',
  'scheduler/readers.c', 'scheduler/scheduler.c', 'scheduler/serving.c', 'scheduler/startup.c', 'scheduler/states.c',
  'scheduler/tables.c', 'scheduler/thread.c', 'scheduler/waiters.c',
)
