layout = run_command(python, files('../install_layout.py'), get_option('prefix'), get_option('libdir'),
  python.get_install_dir(), check: true).stdout().split('\n')
package_dir = layout[0]

# From 3.11 on, one build serves every later Python.
stable_abi = python.language_version().version_compare('>=3.11')
shared_module('_core',
  files('../native/checkpoint.c', '../native/group.c', '../native/job.c', '../native/module.c', '../native/request.c',
    '../native/table.c'),
  name_prefix: '',
  name_suffix: stable_abi ? 'abi3.so' : 'so',
  c_args: stable_abi ? ['-DPy_LIMITED_API=0x030b0000'] : [],
  dependencies: [python_dep, tillite_ps_dep],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: package_dir,
  install_tag: 'python-runtime',
  # The first is where a wheel keeps the libraries.
  install_rpath: '$ORIGIN/native/@0@:$ORIGIN/@1@'.format(get_option('libdir'), layout[1]),
)

# Copied beside the extension, so that PYTHONPATH=BUILD/ps/python works without installing.
foreach file : ['__init__.py', '_core.pyi', '_lasting.py', '_memory.py', '_programs.py', '_torch_backward.py',
                '_torch_collection.py', '_torch_jagged.py', '_torch_prefetch.py', '_torch_backend.py',
                '_torch_jobs.py', '_torch_staging.py', '_torch_threads.py', '_torch_work.py',
                '_torch_modules.py', '_torch_optimizer.py', 'checkpoint.py', 'errors.py', 'job.py', 'options.py',
                '_attached.py', '_state.py', 'group.py', 'py.typed', 'reader.py', 'request.py', 'table.py', 'torch.py']
  custom_target(input: file, output: file, command: ['cp', '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: package_dir,
    install_tag: 'python-runtime',
  )
endforeach
