stack_sources += files('clock.c', 'cpu_list.c', 'error.c', 'histogram.c', 'log.c', 'thread.c', 'version.c')
