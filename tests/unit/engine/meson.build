test('engine', executable('test-engine',
  'cache_bypass.c', 'handshake.c', 'host.c', 'idle.c', 'local.c', 'ports.c', 'sharing.c', 'support.c',
  dependencies: [engine_internal_dep, criterion],
), timeout: 120)

if not dpdk.found()
  warning('SKIPPED: the unit tests of the DPDK back end, which this build lacks')
  subdir_done()
endif
engine_with_dpdk_dep = declare_dependency(
  sources: files('linked_dpdk.c'),
  link_with: dpdk_archive,
  dependencies: [engine_internal_dep, dpdk],
)

test('custom', executable('test-custom', 'custom.c', 'support.c',
  dependencies: [engine_with_dpdk_dep, criterion],
), timeout: 120)

recorded_calls = []
foreach call : [
  'capget', 'getrlimit64', 'rte_dev_probe', 'rte_eal_init', 'rte_eth_dev_close', 'rte_eth_dev_configure',
  'rte_eth_dev_info_get', 'rte_eth_dev_start', 'rte_eth_dev_stop', 'rte_eth_rx_queue_setup', 'rte_eth_tx_queue_setup',
  'rte_flow_create', 'rte_flow_isolate', 'rte_dev_dma_map', 'rte_dev_dma_unmap',
]
  recorded_calls += '-Wl,--wrap=' + call
endforeach

# The tests share the loopback address's UDP ports, so they run one at a time.
test('mlx5', executable('test-mlx5', 'mlx5.c', 'recorder.c', 'support.c',
  dependencies: [engine_with_dpdk_dep, criterion],
  link_args: recorded_calls,
), args: ['--jobs=1'], timeout: 120)
