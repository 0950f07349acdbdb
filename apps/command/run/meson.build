command_sources += files('run.c', 'processes.c', 'supervisor.c', 'trim.c', 'workspace.c')
