# Each folder adds {name: {sources, dependencies}}, so that the programs are built side by side.
programs = {}
foreach folder : ['command', 'server', 'train', 'bench']
  subdir(folder)
endforeach

program_targets = []
foreach name, program : programs
  program_targets += executable(name, program['sources'],
    dependencies: program['dependencies'],
    include_directories: program.get('include_directories', []),
    c_args: program.get('c_args', []),
    install: true,
    install_rpath: program_rpath,
  )
endforeach

subdir('examples')
