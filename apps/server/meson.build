programs += {'tillite-server': {
  'sources': files('main.c'),
  'dependencies': [tillite_ps_dep, dependency('libsystemd')],
}}
