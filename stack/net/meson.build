stack_sources += files(
  'address.c', 'discovery.c', 'echo.c', 'explain.c', 'frame.c', 'ip.c', 'neighbour.c', 'net.c', 'route.c',
)

stack_sources += files('../wire/crc.c')
if host_machine.cpu_family() == 'x86_64'
  stack_sources += files('../wire/crc_avx2.c', '../wire/crc_avx512.c', '../wire/crc_pclmul.c')
endif
stack_dependencies += dependency('libdeflate')
