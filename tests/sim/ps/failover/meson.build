test('failover', executable('test-failover',
    files('campaigns.c', 'coordination.c', 'copies.c', 'counts.c', 'every_frame.c', 'exercises.c', 'faults.c',
      'folder.c', 'races.c', 'scenarios.c', 'training.c', 'trial.c'),
    dependencies: [criterion, sim_job_dep],
  ),
  timeout: 600,
)
