fuzzers += {'checkpoint': {
  'sources': files('fuzz_checkpoint.c'),
  'dependencies': [ps_internal_dep, stack_internal_dep],
}}
