# One set of scenarios, built over each of the two stacks.
executable('peer-tillite', 'peer/scenarios.c', 'peer/transfers.c', 'peer/over_tillite.c', dependencies: tillite_dep)

interop_verbs = [dependency('libibverbs', required: false), dependency('librdmacm', required: false)]
if interop_verbs[0].found() and interop_verbs[1].found()
  executable('peer-verbs', 'peer/scenarios.c', 'peer/transfers.c', 'peer/over_verbs.c', dependencies: interop_verbs)
endif
