engine_sources += files(
  'attach.c', 'capture_reader.c', 'clients.c', 'figures.c', 'inspector.c', 'pcap_file.c', 'prometheus.c',
  'sockets.c', 'stack_figures.c', 'tap.c',
)
libpcap = dependency('libpcap')
engine_dependencies += libpcap
