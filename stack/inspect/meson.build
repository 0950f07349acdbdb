engine_sources += files(
  'attach.c', 'capture_reader.c', 'clients.c', 'failure_files.c', 'figures.c', 'gather.c', 'inspector.c',
  'metrics_server.c', 'pcap_file.c', 'prometheus.c', 'sockets.c', 'stack_figures.c', 'tap.c',
)
libpcap = dependency('libpcap')
engine_dependencies += libpcap
