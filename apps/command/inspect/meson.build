command_sources += files('capture.c', 'capture_output.c', 'targets.c', 'top.c', 'top_report.c', 'top_screen.c')
command_dependencies += [dependency('jansson'), libpcap]
