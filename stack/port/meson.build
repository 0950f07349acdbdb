engine_sources += files(
  'backends.c', 'doorbell.c', 'dpdk_loader.c', 'port.c',
  'packet/filter.c', 'packet/port.c',
  'udp/path.c', 'udp/port.c', 'udp/receive.c', 'udp/send.c',
  'shm/cache_bypass.c', 'shm/handshake.c', 'shm/link.c', 'shm/peers.c', 'shm/port.c', 'shm/queue.c', 'shm/requests.c',
)
engine_dependencies += [dependency('libpcap'), cc.find_library('dl')]
