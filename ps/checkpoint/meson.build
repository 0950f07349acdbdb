ps_sources += files(
  'commit.c', 'export.c', 'file.c', 'folder.c', 'follow.c', 'manifest.c', 'restore.c', 'safetensors.c', 'saved.c',
  'snapshot.c', 'state.c', 'stream.c',
)
ps_dependencies += [dependency('jansson'), dependency('libxxhash')]
