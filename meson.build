project('tillite', 'c', 'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'cpp_std=c++14', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

cc = meson.get_compiler('c')
pkgconfig = import('pkgconfig')

add_project_arguments(
  '-D_GNU_SOURCE', '-DTILLITE_VERSION="@0@"'.format(meson.project_version()),
  '-fno-plt', '-fno-math-errno', '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  cc.get_supported_arguments('-Wno-format-truncation', '-Wno-missing-field-initializers'),
  language: 'c',
)

# For short blocks gcc would inline `rep stos` and `rep movs`, which take longer to start than libc takes to finish.
add_project_arguments(cc.get_supported_arguments('-mstringop-strategy=libcall'), language: 'c')

# A finding ends the test. It also stops gcc warning about the paths that it would add to carry on.
if get_option('b_sanitize') != 'none'
  add_project_arguments('-fno-sanitize-recover=all', language: ['c', 'cpp'])
endif
# gcc does not instrument a memcpy() that it inlines, which would hide most payloads from ThreadSanitizer.
if get_option('b_sanitize') == 'thread'
  add_project_arguments('-fno-builtin', language: ['c', 'cpp'])
endif

threads = dependency('threads')
libm = cc.find_library('m')
# Programs find the libraries under any prefix, with no ldconfig.
program_rpath = '$ORIGIN/..' / get_option('libdir')
# For both libraries. With --no-undefined-version, the link fails if a symbol that a version script lists is gone.
library_link_args = ['-Wl,-Bsymbolic-functions', '-Wl,-z,nodelete', '-Wl,--no-undefined-version']

subdir('stack')
subdir('ps')
subdir('sim')
subdir('apps')
subdir('pmd-config')
subdir('docs')
if get_option('tests')
  subdir('tests')
endif
