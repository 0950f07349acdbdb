stack_public_include = include_directories('include')
stack_private_include = include_directories('.')

# The protocol and its helpers, which do no I/O.
stack_sources = []
stack_dependencies = [threads, libm]
# What drives it on real ports.
engine_sources = []
engine_dependencies = []

foreach part : ['base', 'wire', 'core', 'net', 'rc', 'cm', 'dispatch', 'settings', 'host', 'port', 'engine', 'progress', 'inspect']
  subdir(part)
endforeach

stack_archive = static_library('stack', stack_sources,
  include_directories: [stack_public_include, stack_private_include],
  dependencies: stack_dependencies,
  gnu_symbol_visibility: 'hidden',
)
engine_archive = static_library('engine', engine_sources,
  include_directories: [stack_public_include, stack_private_include],
  dependencies: stack_dependencies + engine_dependencies,
  gnu_symbol_visibility: 'hidden',
)
libtillite = shared_library('tillite',
  link_whole: [stack_archive, engine_archive],
  dependencies: stack_dependencies + engine_dependencies,
  link_args: library_link_args + ['-Wl,--version-script=' + meson.current_source_dir() / 'libtillite.map'],
  link_depends: 'libtillite.map',
  version: meson.project_version(),
  install: true,
)

subdir('port/dpdk')
if dpdk.found()
  subdir('tillite')
endif

tillite_dep = declare_dependency(link_with: libtillite, include_directories: stack_public_include)
# With the private headers and hidden symbols, for tests and the simulator.
stack_internal_dep = declare_dependency(
  link_with: stack_archive,
  include_directories: [stack_public_include, stack_private_include],
  dependencies: stack_dependencies,
)
engine_internal_dep = declare_dependency(
  link_with: engine_archive,
  dependencies: [stack_internal_dep] + engine_dependencies,
)

subdir('ibverbs')

install_subdir('include/tillite', install_dir: get_option('includedir'))
pkgconfig.generate(
  name: 'tillite',
  description: 'A userspace RoCEv2 stack',
  libraries: ['-L${libdir}', '-Wl,-rpath,${libdir}', '-ltillite'],
)
