stack_sources += files('clock.c', 'cpu_list.c', 'error.c', 'histogram.c', 'log.c', 'slices.c', 'thread.c', 'version.c')
