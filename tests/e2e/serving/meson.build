executable('passing-readers', 'passing_readers.c', dependencies: tillite_ps_dep)
