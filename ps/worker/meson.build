ps_sources += files(
  'call.c', 'collective.c', 'deadline.c', 'dense.c', 'device_memory.c', 'leg.c', 'reply.c', 'request.c',
  'route.c', 'rows.c', 'steps.c', 'table.c', 'worker.c',
)
