python = import('python').find_installation(required: get_option('python'), disabler: true)
python_dep = python.dependency(required: get_option('python'), disabler: true, include_type: 'system')
if python_dep.found()
  subdir('tillite')
endif
