executable('engine-peer', 'peer.c', dependencies: dpdk.found() ? engine_with_dpdk_dep : engine_internal_dep)
