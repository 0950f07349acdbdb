test('failover', executable('test-failover',
    files('campaigns.c', 'copies.c', 'every_frame.c', 'exercises.c', 'faults.c', 'folder.c', 'scenarios.c', 'trial.c'),
    dependencies: [criterion, sim_job_dep],
  ),
  timeout: 600,
)
