fuzzers += {'control': {
  'sources': files('fuzz_control.c', 'scheduler.c', 'world.c'),
  'dependencies': [ps_internal_dep, stack_internal_dep],
}}
