shared_folder = get_option('datadir') / 'tillite'

host_scripts = files('tillite-launch', 'tillite-acceptance')
install_data(host_scripts, install_dir: get_option('bindir'), install_mode: 'rwxr-xr-x', install_tag: 'host')
install_subdir('profiles', install_dir: shared_folder, install_tag: 'host')
install_subdir('jobs', install_dir: shared_folder, install_tag: 'host')
install_data('wireshark/tillite.lua', install_dir: shared_folder, install_tag: 'host')

foreach unit : ['tillite-server.service', 'tillite-scheduler.service']
  configure_file(
    input: 'systemd' / unit + '.in',
    output: unit,
    configuration: {'bindir': get_option('prefix') / get_option('bindir')},
    install_dir: 'lib/systemd/system',
    install_tag: 'host',
  )
endforeach
install_data('systemd/tillite.sysusers', rename: 'tillite.conf', install_dir: 'lib/sysusers.d', install_tag: 'host')

# bash-completion looks for a file of each program's name.
foreach name : programs.keys() + ['tillite-launch', 'tillite-acceptance']
  install_data('completion/tillite',
    rename: name,
    install_dir: get_option('datadir') / 'bash-completion/completions',
    install_tag: 'host',
  )
endforeach
