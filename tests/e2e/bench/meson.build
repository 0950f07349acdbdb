executable('steady', 'steady.c', dependencies: tillite_ps_dep)
executable('fixed-work', 'fixed_work.c', meson.project_source_root() / 'apps/bench/in_memory.c',
  include_directories: include_directories('../../../apps/bench'),
  dependencies: [ps_internal_dep, tillite_dep],
)
shared_module('spoiler', 'spoiler.c', include_directories: [stack_public_include, ps_public_include])
executable('backlog', 'backlog.c', dependencies: [sim_job_dep])
