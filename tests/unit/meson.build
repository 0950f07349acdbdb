foreach part : [
  'base', 'wire', 'rc', 'net', 'cm', 'settings', 'engine', 'inspect',
  'store', 'checkpoint', 'cluster', 'ps', 'train',
]
  subdir(part)
endforeach
