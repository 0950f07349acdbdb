executable('steady-worker', 'steady_worker.c', dependencies: tillite_ps_dep)
