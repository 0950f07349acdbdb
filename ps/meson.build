ps_public_include = include_directories('include')
ps_private_include = include_directories('.')

ps_sources = []
ps_dependencies = [threads, libm]

foreach part : ['protocol', 'store', 'checkpoint', 'transport', 'server', 'worker', 'cluster', 'node']
  subdir(part)
endforeach

ps_archive = static_library('ps', ps_sources,
  include_directories: [stack_public_include, ps_public_include, ps_private_include],
  dependencies: ps_dependencies,
  gnu_symbol_visibility: 'hidden',
)
libtillite_ps = shared_library('tillite-ps',
  link_whole: ps_archive,
  dependencies: [tillite_dep] + ps_dependencies,
  link_args: library_link_args + ['-Wl,--version-script=' + meson.current_source_dir() / 'libtillite-ps.map'],
  link_depends: 'libtillite-ps.map',
  version: meson.project_version(),
  install: true,
  install_rpath: '$ORIGIN',
)

tillite_ps_dep = declare_dependency(
  link_with: libtillite_ps,
  include_directories: ps_public_include,
  dependencies: [tillite_dep, threads],
)
# With the private headers and hidden symbols. Add tillite_dep or stack_internal_dep beside it.
ps_internal_dep = declare_dependency(
  link_with: ps_archive,
  include_directories: [stack_public_include, ps_public_include, ps_private_include],
  dependencies: ps_dependencies,
)

install_subdir('include', install_dir: get_option('includedir'), strip_directory: true)
pkgconfig.generate(
  name: 'tillite-ps',
  description: 'A parameter server in a RoCEv2 poll loop, with the ps-lite interface',
  libraries: ['-L${libdir}', '-ltillite-ps', '-pthread'],
  requires: 'tillite',
)

subdir('python')
