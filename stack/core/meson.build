stack_sources += files(
  'counters.c', 'datagram.c', 'frame_queue.c', 'receive.c', 'slab.c', 'stack.c', 'table.c',
  'timer.c', 'transmit.c',
)
