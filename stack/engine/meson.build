engine_sources += files(
  'control.c', 'cores.c', 'endpoint.c', 'engine.c', 'hand_off.c', 'idle.c', 'lcore.c', 'links.c', 'loop_clock.c',
  'metrics.c', 'neighbours.c', 'ports.c', 'raw.c', 'reach.c', 'sharing.c', 'segment.c', 'stalls.c',
)
