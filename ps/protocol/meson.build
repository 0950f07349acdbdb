ps_sources += files('id_index.c')
