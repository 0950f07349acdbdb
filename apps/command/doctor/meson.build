command_sources += files(
  'actions.c', 'check_host.c', 'check_path.c', 'check_sockets.c', 'check_tuning.c', 'cpus.c', 'doctor.c', 'findings.c',
  'journal.c', 'machine.c', 'plan.c', 'plan_cpu.c', 'plan_nic.c', 'plan_rdma.c', 'plan_system.c', 'setup.c', 'text.c',
)
