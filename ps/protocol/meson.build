ps_sources += files('collective.c', 'heap.c', 'id_index.c', 'table_spec.c', 'table_spec_text.c')
