foreach part : ['rc', 'cm', 'ps']
  subdir(part)
endforeach
