stack_sources += files('receive.c', 'stack.c', 'transmit.c')
