# libibverbs.so.1 and librdmacm.so.1 for `tillite verbs`, which puts this folder first in LD_LIBRARY_PATH.
layer_folder = get_option('libdir') / 'tillite' / 'ibverbs'
layer_rpath = '$ORIGIN:$ORIGIN/../..'
ibverbs = dependency('libibverbs')
ibverbs_headers = ibverbs.partial_dependency(compile_args: true, includes: true)
system_ibverbs = ibverbs.get_variable(pkgconfig: 'libdir') / 'libibverbs.so.1'

# The layer depends on the system's library, whose name it has taken, by its full path. Linking against an empty
# library with that path as its soname records the dependency.
system_ibverbs_stub = shared_library('system-ibverbs-stub', 'stub.c', link_args: '-Wl,-soname,' + system_ibverbs)

# Providers and some programs ask for the system library's private version, whose number changes between releases.
ibverbs_map = configure_file(input: 'libibverbs.map.in', output: 'libibverbs.map', configuration: {
  'PRIVATE': run_command('grep', '-aoE', 'IBVERBS_PRIVATE_[0-9]+', system_ibverbs, check: true).stdout().split()[0],
})

ibverbs_layer = shared_library('ibverbs',
  'address.c', 'cq.c', 'cq_ex.c', 'device.c', 'endpoint.c', 'events.c', 'memory.c', 'modify.c', 'port.c', 'post.c',
  'qp.c', 'qp_ex.c', 'srq.c', 'unsupported.c',
  c_args: '-DSYSTEM_IBVERBS="@0@"'.format(system_ibverbs),
  dependencies: [tillite_dep, ibverbs_headers, threads],
  link_args: library_link_args + ['-Wl,--version-script=' + meson.current_build_dir() / 'libibverbs.map',
    '-Wl,--push-state,--no-as-needed,@0@,--pop-state'.format(system_ibverbs_stub.full_path())],
  link_depends: [ibverbs_map, system_ibverbs_stub],
  soversion: '1',
  install: true,
  install_dir: layer_folder,
  install_rpath: layer_rpath,
)

rdmacm = dependency('librdmacm')
system_rdmacm_stub = shared_library('system-rdmacm-stub', 'stub.c',
  link_args: '-Wl,-soname,' + rdmacm.get_variable(pkgconfig: 'libdir') / 'librdmacm.so.1',
)

shared_library('rdmacm',
  'rdmacm/address.c', 'rdmacm/addrinfo.c', 'rdmacm/channel.c', 'rdmacm/connect.c', 'rdmacm/device.c', 'rdmacm/id.c',
  'rdmacm/queue_pair.c', 'rdmacm/unsupported.c',
  dependencies: [tillite_dep, rdmacm.partial_dependency(compile_args: true, includes: true), threads],
  link_with: ibverbs_layer,
  link_args: library_link_args + ['-Wl,--version-script=' + meson.current_source_dir() / 'rdmacm/librdmacm.map',
    '-Wl,--push-state,--no-as-needed,@0@,--pop-state'.format(system_rdmacm_stub.full_path())],
  link_depends: ['rdmacm/librdmacm.map', system_rdmacm_stub],
  soversion: '1',
  install: true,
  install_dir: layer_folder,
  install_rpath: layer_rpath,
)

# It is preloaded into any program, so it cannot depend on a sanitizer's runtime.
shared_module('tillite-verbs-paths', 'paths.c',
  override_options: 'b_sanitize=none',
  install: true,
  install_dir: layer_folder,
)
