executable('ps-lite-scenarios', files('frameworks.cc', 'key_value.cc', 'main.cc', 'small_programs.cc'),
  dependencies: tillite_ps_dep,
  cpp_args: '-UNDEBUG', # The scenarios test DCHECK.
  override_options: ['cpp_std=c++11', 'optimization=1'],
)
