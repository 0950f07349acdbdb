#include <criterion/criterion.h>
#include <stdio.h>
#include <sys/wait.h>
#include <tillite/base.h>
#include <unistd.h>

/* The log of a process that runs @program and exits. A sanitizer's notes are left out. */
static const char *log_of(void (*program)(void))
{
	static char text[4096];
	FILE *file = tmpfile();

	if (!fork()) {
		dup2(fileno(file), STDERR_FILENO);
		program();
		exit(0);
	}
	wait(NULL);
	rewind(file);
	for (char line[256], *end = text; fgets(line, sizeof(line), file);)
		if (line[0] != '=')
			end = stpcpy(end, line);
	fclose(file);
	return text;
}

static void interleave_two_warnings(void)
{
	for (int i = 0; i < 1000; i++) {
		til_log(TIL_LOG_WARNING, "worker %d is late", 3);
		if (i < 2) {
			til_log(TIL_LOG_WARNING, "worker %d is late", 4);
			til_log(TIL_LOG_ERROR, "lost");
		}
	}
}

Test(log, a_repeated_warning_is_written_once_and_then_counted)
{
	cr_expect_str_eq(log_of(interleave_two_warnings), "tillite: warning: worker 3 is late\n"
	                                                  "tillite: warning: worker 4 is late\n"
	                                                  "tillite: error: lost\n"
	                                                  "tillite: error: lost\n"
	                                                  "tillite: warning: worker 3 is late (999 more times)\n"
	                                                  "tillite: warning: worker 4 is late (1 more time)\n");
}

static void repeat_and_fork(void)
{
	til_log(TIL_LOG_WARNING, "late");
	til_log(TIL_LOG_WARNING, "late");
	if (fork())
		wait(NULL);
}

Test(log, a_forked_child_does_not_report_its_parents_repeats)
{
	cr_expect_str_eq(log_of(repeat_and_fork), "tillite: warning: late\ntillite: warning: late (1 more time)\n");
}

static void repeat_among_others(void)
{
	til_log(TIL_LOG_WARNING, "late");
	til_log(TIL_LOG_WARNING, "late");
	for (int i = 0; i < 40; i++)
		til_log(TIL_LOG_WARNING, "other %d", i);
	_exit(0);
}

Test(log, a_count_is_not_lost_among_many_different_warnings)
{
	const char *text = log_of(repeat_among_others);

	cr_expect(strstr(text, "late (1 more time)\n") && strstr(text, "other 39\n"), "%s", text);
}
