ps_sources += files(
  'assemble.c', 'backups.c', 'checkpoints.c', 'collectives.c', 'control.c', 'engine.c', 'events.c', 'handlers.c',
  'import.c', 'job.c', 'loop.c', 'map.c',
  'memory.c', 'metrics.c', 'requests.c', 'row_set.c', 'serving.c',
  'shard_tables.c', 'shards.c', 'state.c', 'tables.c',
)
