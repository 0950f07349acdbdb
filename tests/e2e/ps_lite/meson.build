executable('ps-lite-scenarios', files('frameworks.cc', 'key_value.cc', 'main.cc'),
  dependencies: tillite_ps_dep,
  override_options: ['cpp_std=c++11', 'optimization=1'],
)
