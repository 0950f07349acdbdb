stack_sources += files('standby.c')
engine_sources += files('progress.c')
