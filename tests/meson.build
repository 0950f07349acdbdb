criterion = dependency('criterion')

foreach kind : ['sim', 'unit', 'e2e', 'interop', 'fuzz']
  subdir(kind)
endforeach
