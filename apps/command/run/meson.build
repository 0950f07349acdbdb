command_sources += files('run.c', 'site.c', 'processes.c', 'supervisor.c', 'trim.c')
