foreach part : [
  'base', 'wire', 'rc', 'net', 'cm', 'settings', 'engine', 'progress', 'inspect',
  'store', 'checkpoint', 'cluster', 'train', 'verbs',
]
  subdir(part)
endforeach
