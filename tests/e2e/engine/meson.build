executable('engine-peer', 'peer.c', dependencies: engine_internal_dep)
