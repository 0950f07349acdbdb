stack_sources += files(
  'address.c', 'datagram.c', 'discovery.c', 'echo.c', 'explain.c', 'frame.c', 'ip.c', 'neighbour.c', 'net.c', 'route.c',
  'sharing.c',
)
