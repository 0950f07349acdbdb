ps_sources += files(
  '../protocol/table_spec.c', '../protocol/table_spec_text.c',
  'array.c', 'dense.c', 'frozen.c', 'headroom.c', 'helper.c', 'index.c', 'initial.c', 'memory.c',
  'optimizer.c', 'reduce.c', 'sparse.c', 'store.c',
  'kernels/choose.c', 'kernels/portable.c',
)
if host_machine.cpu_family() == 'x86_64'
  ps_sources += files('kernels/avx2.c', 'kernels/avx512.c')
endif
