#include "systems/cluster.h"
#include "harness/machine.h"
#include "node.h"
#include "process.h"

#include <signal.h>
#include <sys/wait.h>

static pid_t scheduler, servers[MAX_SERVERS];

/* All share the server's core, so none may spin for ever. */
static pid_t start(const char *option, const char *value)
{
	pid_t pid = process_fork(SIGKILL);

	if (pid)
		return pid;
	node_check(machine_confine(node.cpus[1], node.cpus[1]));
	process_exec((const char *[]){"tillite-server", "--idle", "shared", option, value, NULL});
}

void cluster_start_server(unsigned rank)
{
	char text[16];

	snprintf(text, sizeof(text), "%u", rank);
	servers[rank] = start("--rank", text);
}

void cluster_start(void)
{
	scheduler = start("--scheduler-only", NULL);
	for (unsigned rank = 0; rank < node.bench_case->servers; rank++)
		cluster_start_server(rank);
}

pid_t cluster_server(unsigned rank)
{
	return servers[rank];
}

void cluster_kill_server(unsigned rank)
{
	kill(servers[rank], SIGKILL);
	waitpid(servers[rank], NULL, 0);
	servers[rank] = 0;
}

void cluster_end(void)
{
	for (unsigned rank = 0; rank < node.bench_case->servers; rank++)
		if (servers[rank])
			process_reap(servers[rank], "a server");
	process_reap(scheduler, "the scheduler");
}
