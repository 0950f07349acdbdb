executable('scenarios', files('main.c', 'collectives.c', 'handlers.c', 'lifetime.c', 'rows.c', 'tables.c'),
  dependencies: tillite_ps_dep,
)
