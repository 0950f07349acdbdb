stack_sources += files(
  'active.c', 'close.c', 'id.c', 'options.c', 'passive.c', 'path_check.c', 'path_service.c', 'receive.c', 'send.c',
)
