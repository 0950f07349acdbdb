criterion = dependency('criterion')

foreach kind : ['mlx5_device', 'sim', 'unit', 'e2e', 'interop', 'fuzz']
  subdir(kind)
endforeach
