executable('replay', 'replay.c', dependencies: [ps_internal_dep, tillite_dep])
