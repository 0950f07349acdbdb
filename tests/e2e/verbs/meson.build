executable('mixed-worker', 'mixed_worker.c', dependencies: tillite_ps_dep)
