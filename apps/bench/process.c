#include "process.h"
#include "node.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

char *helper_path(const char *name)
{
	static const char *const places[] = {".", "bench", ("../" BENCH_LIBEXEC)};
	char *self = realpath("/proc/self/exe", NULL), *path;
	const char *folder = self ? dirname(self) : ".";

	for (unsigned i = 0; i < COUNT_OF(places) && asprintf(&path, "%s/%s/%s", folder, places[i], name) > 0; i++) {
		if (!access(path, R_OK)) {
			free(self);
			return path;
		}
		free(path);
	}
	node_die("%s is not installed beside %s/tillite-bench; build and install the whole project", name, folder);
}

pid_t process_fork(int death_signal)
{
	pid_t pid = fork();

	if (pid < 0)
		node_die("cannot start a process: %s", strerror(errno));
	if (!pid)
		prctl(PR_SET_PDEATHSIG, death_signal);
	return pid;
}

void process_exec(const char *const *argv)
{
	char *program = helper_path(argv[0]);

	execv(program, (char **)argv);
	node_die("cannot run %s: %s", program, strerror(errno));
}

void process_exec_python(void)
{
	execl(BENCH_PYTHON, BENCH_PYTHON, helper_path("python_node.py"), NULL);
	node_die("cannot run " BENCH_PYTHON ": %s", strerror(errno));
}

void process_reap(pid_t pid, const char *name)
{
	int status = -1;

	if (waitpid(pid, &status, 0) < 0 || status)
		node_die("%s failed, with wait status %#x", name, status);
}

double process_bytes(pid_t pid, const char *field)
{
	char path[64], line[256], name[64];
	double kibibytes = 0;
	bool found = false;

	snprintf(path, sizeof(path), "/proc/%d/status", pid);

	FILE *file = fopen(path, "r");

	while (file && !found && fgets(line, sizeof(line), file))
		found = sscanf(line, "%63[^:]: %lf", name, &kibibytes) == 2 && !strcmp(name, field);
	if (!found)
		node_die("%s has no %s", path, field);
	fclose(file);
	return kibibytes * KiB;
}

double process_memory(pid_t pid)
{
	return process_bytes(pid, "RssAnon") + process_bytes(pid, "RssShmem");
}

double process_cpu_ns(pid_t pid)
{
	struct timespec used;
	clockid_t clock;

	if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
		node_die("cannot read the CPU time of process %d", pid);
	return used.tv_sec * 1e9 + used.tv_nsec;
}

struct til_process process_find(pid_t pid)
{
	struct til_process *processes, found = {0};
	int count = node_check(til_process_list(&processes));

	for (int i = 0; i < count; i++)
		if (processes[i].pid == pid)
			found = processes[i];
	free(processes);
	if (!found.pid)
		node_die("the metrics of process %d cannot be found", pid);
	return found;
}

struct figure_total process_figure(pid_t pid, const char *name, double value)
{
	struct til_process process = process_find(pid);
	struct figure_total total = {0};
	const struct til_figure *figure;
	struct til_figures *figures;

	node_check(til_figures_read(&process, &figures));
	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++) {
		if (strcmp(figure->name, name) != 0)
			continue;
		total.count++;
		total.sum += figure->kind == TIL_FIGURE_LATENCY ? (double)figure->histogram->sum : figure->value;
		total.equal += figure->value == value;
	}
	til_figures_free(figures);
	return total;
}
