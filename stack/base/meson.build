stack_sources += files('clock.c', 'error.c', 'histogram.c', 'log.c', 'thread.c', 'version.c')
