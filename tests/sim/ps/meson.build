test('ps', executable('test-ps',
    files('calls.c', 'collective_failures.c', 'collectives.c',
      'credits.c', 'histories.c', 'hosted.c', 'membership.c', 'memory.c',
      'observers.c', 'saving.c', 'steps.c', 'tables.c', 'zero_copy.c'),
    dependencies: [criterion, sim_job_dep],
    link_args: '-Wl,--wrap=realloc',
  ),
  timeout: 120,
)
subdir('failover')
