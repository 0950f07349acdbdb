# Built against the system's libibverbs and Open MPI, as any other program is.
executable('verbs-scenarios', 'scenarios.c', 'two_processes.c', 'end.c', dependencies: [dependency('libibverbs'), threads])
test_mpi = dependency('ompi-c', required: false, include_type: 'system')
if test_mpi.found()
  executable('mpi-allreduce', 'mpi_allreduce.c', dependencies: test_mpi)
endif
