test('wire',
  executable('test-wire', files('frames.c', 'ip_id.c'),
    dependencies: [criterion, stack_internal_dep, dependency('libpcap')],
  ),
  workdir: meson.project_source_root() / 'tests/interop/captures',
)
