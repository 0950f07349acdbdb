fuzzers += {'server': {'sources': files('server.c'), 'dependencies': [ps_internal_dep, stack_internal_dep]}}
