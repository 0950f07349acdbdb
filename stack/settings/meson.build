stack_sources += files('help.c', 'ini_file.c', 'names.c', 'settings.c', 'table.c', 'values.c')
stack_dependencies += dependency('inih')
