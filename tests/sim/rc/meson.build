test('sim-rc',
  executable('test-sim-rc',
    files('loss_patterns.c', 'model.c', 'pair.c'),
    dependencies: [criterion, sim_dep, stack_internal_dep],
  ),
  timeout: 300,
)
