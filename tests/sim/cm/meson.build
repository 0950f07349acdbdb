test('sim-cm',
  executable('test-sim-cm', 'bare.c', 'connect.c', 'diagnoses.c', 'ends.c', 'foreign.c', 'loss.c', 'sharing.c',
    dependencies: [sim_dep, stack_internal_dep, criterion],
  ),
  suite: 'sim',
  timeout: 120,
)
