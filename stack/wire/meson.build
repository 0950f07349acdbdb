stack_sources += files('build.c', 'crc.c', 'crc_shift.c', 'ip_id.c', 'packet.c')
if host_machine.cpu_family() == 'x86_64'
  stack_sources += files('crc_avx2.c', 'crc_avx512.c', 'crc_avx512_pclmul.c', 'crc_pclmul.c')
endif
stack_dependencies += dependency('libdeflate')
