threaded_job = executable('threaded-job', 'threaded_job.c', dependencies: [tillite_ps_dep, threads])
# What test_thread_sanitizer.py runs, from a build folder configured with -Db_sanitize=thread.
foreach program : program_targets
  if program.name() == 'tillite'
    alias_target('tsan-programs', threaded_job, program)
  endif
endforeach
