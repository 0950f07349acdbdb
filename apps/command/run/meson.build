command_sources += files('run.c', 'processes.c', 'replacements.c', 'supervisor.c', 'trim.c', 'workspace.c')
