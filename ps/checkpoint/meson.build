ps_sources += files(
  'chain.c', 'commit.c', 'export.c', 'file.c', 'folder.c', 'follow.c', 'import.c', 'input.c', 'manifest.c',
  'restore.c', 'safetensors.c', 'saved.c', 'shard_file.c', 'snapshot.c', 'state.c', 'stream.c',
)
ps_dependencies += [dependency('jansson'), dependency('libxxhash')]
