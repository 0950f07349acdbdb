command_sources = files('drain.c', 'interrupt.c', 'main.c', 'options.c', 'verbs.c')
command_dependencies = [tillite_ps_dep, libm]

foreach subcommand : ['run', 'checkpoint', 'perf', 'doctor', 'inspect']
  subdir(subcommand)
endforeach

programs += {'tillite': {
  'sources': command_sources,
  'dependencies': command_dependencies,
  'include_directories': include_directories('.'),
}}
