ps_sources += files('direct_transport.c', 'outbox.c', 'stack_transport.c')
