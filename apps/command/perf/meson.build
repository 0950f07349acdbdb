command_sources += files('client.c', 'endpoint.c', 'perf.c', 'report.c', 'rping.c', 'server.c')
