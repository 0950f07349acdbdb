# The driver's glue table is private, and its layout differs from one DPDK release to the next.
if not dpdk.found() or not dpdk.version().startswith('22.11.')
  subdir_done()
endif

shared_module('mlx5-device',
  'commands.c', 'completions.c', 'context.c', 'glue.c', 'kernel.c', 'memory.c', 'ports.c', 'receive.c', 'registers.c',
  'send.c', 'steering.c',
  name_prefix: '',
  dependencies: [dependency('libibverbs').partial_dependency(compile_args: true, includes: true), threads,
    cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  override_options: ['b_sanitize=none'],
)
