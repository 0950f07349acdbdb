ps_sources += files('outbox.c', 'direct/direct_transport.c', 'stack/stack_transport.c')
subdir('verbs')
