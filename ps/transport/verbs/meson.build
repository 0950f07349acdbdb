ps_sources += files('channel.c', 'connect.c', 'device.c', 'memory.c', 'verbs_transport.c')
ps_dependencies += [dependency('libibverbs'), dependency('librdmacm')]
