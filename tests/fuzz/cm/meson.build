fuzzers += {'cm': {'sources': files('fuzz_cm.c'), 'dependencies': [stack_internal_dep]}}
