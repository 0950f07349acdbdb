# Each folder adds {name: {sources, dependencies}}.
fuzzers = {}
foreach target : ['frame', 'cm', 'server', 'control', 'checkpoint']
  subdir(target)
endforeach

if get_option('fuzz')
  foreach name, fuzzer : fuzzers
    executable('fuzz-' + name, fuzzer['sources'],
      dependencies: fuzzer['dependencies'],
      link_args: '-fsanitize=fuzzer',
    )
  endforeach
endif
