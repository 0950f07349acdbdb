test('engine', executable('test-engine',
  'cache_bypass.c', 'callers.c', 'host.c', 'idle.c', 'local.c', 'reopen.c', 'support.c',
  dependencies: [engine_internal_dep, criterion],
), timeout: 120)

recorded_calls = []
foreach call : [
  'capget', 'getrlimit64', 'rte_dev_probe', 'rte_eal_init', 'rte_eth_dev_close', 'rte_eth_dev_configure',
  'rte_eth_dev_info_get', 'rte_eth_dev_start', 'rte_eth_dev_stop', 'rte_eth_rx_queue_setup', 'rte_eth_tx_queue_setup',
  'rte_flow_create', 'rte_flow_isolate', 'rte_dev_dma_map', 'rte_dev_dma_unmap',
]
  recorded_calls += '-Wl,--wrap=' + call
endforeach

# The tests share the loopback address's UDP ports, so they take turns.
test('mlx5', executable('test-mlx5', 'mlx5.c', 'recorder.c', 'support.c',
  dependencies: [engine_internal_dep, criterion],
  link_args: recorded_calls,
), args: ['--jobs=1'], timeout: 120)
