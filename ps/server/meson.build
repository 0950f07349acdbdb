ps_sources += files(
  'call.c', 'collective.c', 'connection.c', 'dense.c', 'exchange.c', 'mailbox.c', 'pages.c', 'parking.c',
  'round.c', 'rows.c', 'shard.c', 'table.c',
)
