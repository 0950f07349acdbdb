ps_sources += files(
  'call.c', 'collective.c', 'connection.c', 'deadline.c', 'dense.c', 'device_memory.c', 'observer.c', 'reply.c',
  'request.c', 'row_set.c', 'rows.c', 'steps.c', 'subrequest.c', 'table.c', 'worker.c',
)
