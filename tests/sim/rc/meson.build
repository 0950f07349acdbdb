test('sim-rc',
  executable('test-sim-rc',
    files(
      'congestion.c', 'drops.c', 'errors.c', 'fanout.c', 'links.c', 'loss_patterns.c', 'model.c', 'operations.c',
      'notification.c', 'pair.c', 'recovery.c', 'runs.c', 'sockets.c', 'states.c',
    ),
    dependencies: [criterion, sim_dep, stack_internal_dep],
    link_args: '-Wl,--wrap=til_responder_receive_middle',
  ),
  timeout: 300,
)
