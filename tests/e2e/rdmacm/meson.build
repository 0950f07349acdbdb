executable('rdmacm-scenarios', 'scenarios.c', dependencies: [dependency('libibverbs'), dependency('librdmacm')])
