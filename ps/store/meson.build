ps_sources += files(
  'admission.c', 'array.c', 'changes.c', 'dense.c', 'eviction.c', 'expiry.c', 'frozen.c', 'headroom.c', 'helper.c',
  'index.c', 'initial.c', 'memory.c', 'optimizer.c', 'reduce.c', 'replica.c', 'rows.c', 'sparse.c', 'storage.c',
  'store.c', 'kernels/choose.c', 'kernels/portable.c',
)
if host_machine.cpu_family() == 'x86_64'
  ps_sources += files('kernels/avx2.c', 'kernels/avx512.c')
endif
