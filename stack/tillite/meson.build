# The library looks for its DPDK module in a folder of this name beside itself, in a build as in an installation.
# The module has its own copies of the library's stateless helpers, which the library does not export.
dpdk_module = shared_module('port-dpdk', '../host/sysfs.c', '../net/ip.c', '../port/port.c',
  name_prefix: '',
  include_directories: [stack_public_include, stack_private_include],
  link_whole: dpdk_archive,
  link_with: libtillite,
  dependencies: [dpdk, threads],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: get_option('libdir') / 'tillite',
  install_rpath: '$ORIGIN/..',
)
