ps_sources += files('collective.c', 'heap.c', 'id_index.c')
