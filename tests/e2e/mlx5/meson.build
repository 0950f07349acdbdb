executable('bulk-worker', 'bulk_worker.c', dependencies: tillite_ps_dep)
executable('fixed-traffic', 'fixed_traffic.c', '../../mlx5_device/registers.c',
  include_directories: include_directories('../../mlx5_device'),
  dependencies: [ps_internal_dep, tillite_dep],
)
executable('port-probe', 'port_probe.c', dependencies: tillite_dep)
