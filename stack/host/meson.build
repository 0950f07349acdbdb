engine_sources += files(
  'abstract_socket.c', 'addresses.c', 'cpus.c', 'descriptors.c', 'duplicate_address.c', 'interface.c', 'netlink.c',
  'shared_memory.c', 'sysfs.c',
)
engine_dependencies += dependency('libmnl')
