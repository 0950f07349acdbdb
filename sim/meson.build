# It calls only the stack's public interface: use it with stack_internal_dep or tillite_dep.
sim_archive = static_library('sim', files('agenda.c', 'connect.c', 'node.c', 'seeds.c', 'sim.c', 'streams.c', 'wire.c'),
  include_directories: stack_public_include,
)
sim_dep = declare_dependency(link_with: sim_archive, include_directories: [include_directories('.'), stack_public_include])

# Whole jobs, from the parameter server's own node, member and scheduler.
sim_job_archive = static_library('sim-job', files('ps_control.c', 'ps_job.c', 'ps_process.c', 'ps_round.c', 'ps_segments.c'),
  include_directories: [stack_public_include, ps_public_include, ps_private_include],
)
sim_job_dep = declare_dependency(link_with: sim_job_archive, dependencies: [ps_internal_dep, sim_dep, engine_internal_dep])
