# pytest runs these folders. Each builds the programs that its tests start.
foreach part : ['job', 'engine', 'ps', 'ps_lite', 'python', 'verbs', 'ibverbs', 'rdmacm', 'ops', 'train', 'bench', 'threads', 'serving', 'mlx5']
  subdir(part)
endforeach
