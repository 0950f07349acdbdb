executable('job-probe', 'probe.c', dependencies: tillite_ps_dep)
executable('job-ledger', 'ledger.c', dependencies: tillite_ps_dep)
