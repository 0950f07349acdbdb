wanted = get_option('bench')
peers = [
  dependency('libzmq', required: wanted, include_type: 'system'),
  dependency('ompi-c', required: wanted, include_type: 'system'),
  meson.get_compiler('cpp').find_library('gloo', required: wanted),
]
foreach peer : peers
  if not peer.found()
    subdir_done()
  endif
endforeach

hiredis = dependency('hiredis', required: false, include_type: 'system')
helpers_dir = get_option('libexecdir') / 'tillite'
bench_python = import('python').find_installation(required: false)

bench_sources = files(
  'cases.c', 'in_memory.c', 'loss.c', 'main.c', 'node.c', 'node_main.c', 'process.c', 'report.c', 'scaling.c',
  'selection.c', 'targets.c',
  'harness/comparison.c', 'harness/distance.c', 'harness/machine.c', 'harness/session.c', 'harness/unpaced.c',
  'harness/unprivileged.c', 'harness/veth.c',
  'systems/cluster.c', 'systems/gloo.c', 'systems/gloo_pair.cc', 'systems/jitter.c', 'systems/link.c', 'systems/mpi.c',
  'systems/peer.c', 'systems/reader.c', 'systems/redis.c', 'systems/tcp.c', 'systems/tillite.c', 'systems/udp_link.c',
  'systems/zeromq.c',
  'workloads/allreduce.c', 'workloads/dense.c', 'workloads/footprint.c', 'workloads/lookup.c', 'workloads/models.c',
  'workloads/new_backup.c', 'workloads/pause.c', 'workloads/programs.c', 'workloads/small.c', 'workloads/sparse.c',
  'workloads/sweep.c', 'workloads/sync_round.c', 'workloads/tails.c', 'workloads/tensor.c', 'workloads/verbs.c',
)

programs += {'tillite-bench': {
  'sources': bench_sources,
  # The shared libraries come first, so that tillite is measured as users get it. The other systems' servers take
  # their tables from the static archive.
  'dependencies': [tillite_ps_dep, sim_dep, ps_internal_dep, dependency('jansson'), libm, hiredis] + peers,
  'include_directories': include_directories('.'),
  'c_args': [
    '-DBENCH_LIBEXEC="@0@"'.format(helpers_dir),
    '-DBENCH_PYTHON="@0@"'.format(bench_python.found() ? bench_python.full_path() : '/usr/bin/python3'),
  ] + (hiredis.found() ? ['-DBENCH_HAS_HIREDIS'] : []),
}}

foreach file : ['python_node.py', 'python_recommender.py']
  configure_file(input: file, output: file, copy: true, install_dir: helpers_dir)
endforeach
executable('simulated-round', 'simulated_round.c', dependencies: sim_job_dep, install: true, install_dir: helpers_dir)
executable('ps-lite-latency', 'ps_lite_latency.cc',
  dependencies: tillite_ps_dep,
  install: true,
  install_dir: helpers_dir,
  install_rpath: '$ORIGIN/../..' / get_option('libdir'),
)
