ps_sources += files('heap.c', 'id_index.c')
