#include "inspect/targets.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long pid_in(const char *text)
{
	char *end;
	long pid = strtol(text, &end, 10);

	return *end ? 0 : pid;
}

static bool is_named(const struct til_process *process, const char *wanted)
{
	size_t length = strlen(wanted);

	/* "server" names "server-0" and "server-1". */
	return pid_in(wanted) == process->pid ||
	       (!strncmp(process->name, wanted, length) && (!process->name[length] || process->name[length] == '-'));
}

/*
 * A process can be attached to only from its own network namespace. Root enters that; for other users this does
 * nothing.
 */
static void follow_into_namespace(long pid)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%ld/ns/net", pid);
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd >= 0) {
		setns(fd, CLONE_NEWNET);
		close(fd);
	}
}

static const char *first_unmatched(char *const *wanted, int wanted_count, const struct til_process *all, int count)
{
	for (int w = 0; w < wanted_count; w++) {
		bool found = false;

		for (int i = 0; i < count; i++)
			found |= is_named(&all[i], wanted[w]);
		if (!found)
			return wanted[w];
	}
	return NULL;
}

int find_targets(char *const *wanted, int wanted_count, struct til_process **targets)
{
	struct til_process *all;
	int kept = 0;

	if (wanted_count && pid_in(wanted[0]))
		follow_into_namespace(pid_in(wanted[0]));
	int count = til_process_list(&all);

	if (count < 0)
		return count;
	const char *unmatched = first_unmatched(wanted, wanted_count, all, count);

	for (int i = 0; i < count; i++) {
		bool keep = !wanted_count && (geteuid() == 0 || all[i].uid == geteuid());

		for (int w = 0; w < wanted_count; w++)
			keep |= is_named(&all[i], wanted[w]);
		if (keep)
			all[kept++] = all[i];
	}
	if (kept && !unmatched) {
		*targets = all;
		return kept;
	}
	free(all);
	if (unmatched)
		return til_fail(-ESRCH, "no tillite process has the pid or name \"%s\"; `tillite top` lists them",
		                unmatched);
	if (count)
		return til_fail(-EACCES, "the tillite processes here belong to other users; run this as their owner");
	return til_fail(
	        -ESRCH,
	        "no tillite process shows in this network namespace; a worker does once its whole job has joined");
}
