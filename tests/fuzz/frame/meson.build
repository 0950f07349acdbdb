fuzzers += {'frame': {'sources': files('fuzz_frame.c', 'target.c'), 'dependencies': [stack_internal_dep]}}
