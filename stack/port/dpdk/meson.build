# DPDK's headers are not warning-free, so they count as the system's.
dpdk = dependency('libdpdk', version: '>=22.11', include_type: 'system', required: get_option('dpdk'))
if not dpdk.found()
  warning('Building without the DPDK back end, which needs DPDK 22.11 or later: ' +
    'the mlx5 and custom profiles and telemetry will not work')
  subdir_done()
endif

dpdk_archive = static_library('port-dpdk',
  'custom.c', 'eal.c', 'eal_arguments.c', 'eal_log.c', 'eal_ports.c', 'flows.c', 'mlx5.c', 'module.c', 'port.c',
  'queue.c', 'strays.c', 'zero_copy.c',
  include_directories: [stack_public_include, stack_private_include],
  dependencies: [dpdk, threads],
  gnu_symbol_visibility: 'hidden',
)
