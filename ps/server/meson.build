ps_sources += files(
  'call.c', 'collective.c', 'collective_pool.c', 'collective_request.c', 'connection.c', 'dense.c', 'drop.c',
  'exchange.c', 'import.c', 'mailbox.c', 'observer.c', 'pages.c', 'reader.c', 'receive.c', 'reply.c', 'round.c', 'row_set.c',
  'rows.c', 'shard.c', 'table.c', 'wait_queue.c', 'zero_copy.c',
  'replica/backup.c', 'replica/changes.c', 'replica/copy.c', 'replica/log.c', 'replica/primary.c',
  'replica/progress.c', 'replica/replica.c',
  'replica/resume.c', 'replica/take_over.c', 'replica/withhold.c',
)
