executable('job-probe', 'probe.c', dependencies: tillite_ps_dep)
