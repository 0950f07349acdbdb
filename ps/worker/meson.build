ps_sources += files(
  'call.c', 'connection.c', 'deadline.c', 'dense.c', 'device_memory.c', 'failover.c', 'import.c', 'observer.c', 'reply.c',
  'request.c', 'row_set.c', 'rows.c', 'steps.c', 'subrequest.c', 'table.c', 'worker.c',
  'collective/group.c', 'collective/host.c', 'collective/lane.c', 'collective/network.c', 'collective/operation.c',
  'collective/point_to_point.c', 'collective/prepare.c', 'collective/setup.c',
)
