stack_sources += files(
  'active.c', 'close.c', 'id.c', 'lookup.c', 'options.c', 'passive.c', 'path_check.c', 'path_service.c',
  'presence.c', 'receive.c', 'search.c', 'send.c', 'service.c',
)
