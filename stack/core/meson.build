stack_sources += files('table.c', 'timer.c')
