ps_sources += files(
  'message.c', 'system.c',
  # The scheduler's logic, which does no I/O, and what runs it.
  'scheduler.c', 'admission.c', 'roster.c', 'presence.c', 'barriers.c', 'registry.c', 'cuts.c', 'waiters.c',
  'service.c',
  # Every node's side.
  'launcher.c', 'plan.c', 'joining.c', 'control.c', 'chores.c', 'member.c', 'member_calls.c',
)
