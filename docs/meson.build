# The manual pages come from the programs' --help, which must be able to run here.
if meson.can_run_host_binaries() and get_option('b_sanitize') == 'none' and not get_option('fuzz')
  man_pages = ['tillite.ini.5']
  man_folders = [get_option('mandir') / 'man5']
  foreach name : programs.keys() + [
    'tillite-launch', 'tillite-acceptance',
    'tillite-run', 'tillite-top', 'tillite-capture', 'tillite-doctor', 'tillite-setup', 'tillite-perf',
    'tillite-checkpoint', 'tillite-verbs', 'tillite-drain',
  ]
    man_pages += name + '.1'
    man_folders += get_option('mandir') / 'man1'
  endforeach
  custom_target('man-pages',
    input: [program_targets, host_scripts],
    output: man_pages,
    command: [find_program('man/from_help.py'), 'man', '@OUTDIR@', '@INPUT@'],
    install: true,
    install_dir: man_folders,
    install_tag: 'man',
  )
endif
