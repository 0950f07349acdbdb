stack_sources += files('frame_queue.c', 'link.c', 'slab.c', 'table.c', 'timer.c')
