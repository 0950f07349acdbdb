command_sources += files('checkpoint.c')
