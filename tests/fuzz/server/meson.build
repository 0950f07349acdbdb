fuzzers += {'server': {'sources': files('copies.c', 'server.c'), 'dependencies': [ps_internal_dep, stack_internal_dep]}}
