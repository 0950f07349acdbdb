ps_sources += files(
  'assemble.c', 'checkpoints.c', 'collectives.c', 'control.c', 'engine.c', 'events.c', 'handlers.c',
  'import.c', 'job.c', 'loop.c',
  'memory.c', 'metrics.c', 'requests.c', 'row_set.c', 'serving.c', 'state.c', 'tables.c',
)
