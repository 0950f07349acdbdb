stack_sources += files('build.c', 'packet.c')
