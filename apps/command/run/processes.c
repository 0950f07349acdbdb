/* Starting a job's processes, and making sure that none outlives it. */
#include "run/run.h"

#include "commands.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <tillite/host.h>
#include <unistd.h>

enum {
	KILL_TIMEOUT_MS = 10000
};

static const char *role_name(enum til_ps_role role)
{
	return role == TIL_PS_WORKER ? "worker" : role == TIL_PS_SERVER ? "server" : "scheduler";
}

const char *process_marker(const struct process *process, char text[32])
{
	snprintf(text, 32, "%s-%d", role_name(process->role), process->rank);
	return text;
}

const char *process_name(const struct process *process, char text[64])
{
	if (process->role == TIL_PS_SCHEDULER)
		snprintf(text, 64, "the scheduler (pid %d)", process->pid);
	else
		snprintf(text, 64, "%s %d (pid %d)", role_name(process->role), process->rank, process->pid);
	return text;
}

const char *process_describe_end(const struct process *process, char text[128])
{
	int status = process->wait_status;
	char name[64];

	process_name(process, name);
	if (!WIFSIGNALED(status))
		snprintf(text, 128, "%s exited with status %d", name, WEXITSTATUS(status));
	else if (sigabbrev_np(WTERMSIG(status)))
		snprintf(text, 128, "%s was killed by SIG%s", name, sigabbrev_np(WTERMSIG(status)));
	else
		snprintf(text, 128, "%s was killed by signal %d", name, WTERMSIG(status));
	return text;
}

/* `cores` is for the whole job: the servers' lcores take the first, then each worker one. The rest go unpinned. */
static void export_share_of_cores(const struct job *job, const struct process *process)
{
	int lcores = (int)til_settings_number(job->settings, "lcores");
	int first = process->role == TIL_PS_SERVER ? process->rank * lcores : job->servers * lcores + process->rank;
	int wanted = process->role == TIL_PS_SERVER ? lcores : 1;
	uint16_t cores[TIL_MAX_CPUS];
	char share[512] = "";

	unsetenv("TILLITE_CORES");
	/* Without the setting, til_host_cores() would give the isolated cores, which another job may hold. */
	if (process->role == TIL_PS_SCHEDULER || !*til_settings_text(job->settings, "cores") ||
	    first + wanted > til_host_cores(job->settings, -1, cores))
		return;
	for (int i = 0; i < wanted; i++)
		snprintf(share + strlen(share), sizeof(share) - strlen(share), i ? ",%d" : "%d", cores[first + i]);
	setenv("TILLITE_CORES", share, true);
}

/* A server pins its own lcores. A worker's loop runs on the program's threads, so the whole process is pinned. */
static int pin_worker(const struct process *process)
{
	const char *core = getenv("TILLITE_CORES");
	cpu_set_t set;

	if (process->role != TIL_PS_WORKER || !core)
		return 0;
	CPU_ZERO(&set);
	CPU_SET(strtoul(core, NULL, 10), &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		return til_fail(-EINVAL,
		                "`cores` gives worker %d core %s, which is offline or outside this process's cpuset; "
		                "choose another",
		                process->rank, core);
	return 0;
}

static void export_identity(const struct job *job, const struct process *process)
{
	char rank[16];

	snprintf(rank, sizeof(rank), "%d", process->rank);
	setenv("TILLITE_RANK", rank, true);
	if (job->ps_lite) {
		setenv("DMLC_ROLE", role_name(process->role), true);
		setenv("DMLC_RANK", rank, true);
	} else {
		setenv("RANK", rank, true);
		setenv("LOCAL_RANK", rank, true);
	}
	export_share_of_cores(job, process);
}

/* Prefer the tillite-server beside this program, which is of the same release, to one on the PATH. */
static void exec_server(const struct process *process)
{
	char name[] = "tillite-server", scheduler_only[] = "--scheduler-only", path[PATH_MAX];
	char *arguments[] = {name, process->role == TIL_PS_SCHEDULER ? scheduler_only : NULL, NULL};
	ssize_t length = readlink("/proc/self/exe", path, sizeof(path) - sizeof(name));
	char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;

	if (slash) {
		memcpy(slash + 1, name, sizeof(name));
		execv(path, arguments);
	}
	execvp(name, arguments);
}

static bool runs_command(const struct job *job, const struct process *process)
{
	return job->ps_lite || process->role == TIL_PS_WORKER;
}

static int cannot_start(const struct job *job, const struct process *process)
{
	return til_fail(-errno, "cannot start %s: %s", runs_command(job, process) ? job->command[0] : "tillite-server",
	                strerror(errno));
}

/*
 * Runs in the forked child, and returns only on failure. The child stays in the terminal's process group, so that
 * Ctrl-Z and a debugger in worker 0 work.
 */
static int exec_child(const struct job *job, const struct process *process, pid_t parent)
{
	sigset_t none;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		return -ESRCH;
	if (process->role != TIL_PS_WORKER || process->rank) {
		close(STDIN_FILENO);
		if (open("/dev/null", O_RDONLY) < 0)
			return cannot_start(job, process);
	}
	export_identity(job, process);
	if (pin_worker(process))
		return -EINVAL;
	signal(SIGINT, SIG_DFL);
	signal(SIGPIPE, SIG_DFL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	if (runs_command(job, process))
		execvp(job->command[0], job->command);
	else
		exec_server(process);
	return cannot_start(job, process);
}

int process_start(const struct job *job, struct process *process)
{
	pid_t parent = getpid();
	struct {
		int status;
		char why[TIL_ERROR_MAX];
	} failure = {0};
	int report[2], status = 0;

	if (pipe2(report, O_CLOEXEC))
		return til_fail(-errno, "cannot make a pipe: %s", strerror(errno));
	process->pid = fork();
	if (!process->pid) {
		failure.status = exec_child(job, process, parent);
		snprintf(failure.why, sizeof(failure.why), "%s", til_last_error());
		_exit(write(report[1], &failure, sizeof(failure)) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
	}
	if (process->pid < 0)
		status = cannot_start(job, process);
	close(report[1]);
	if (!status && read(report[0], &failure, sizeof(failure)) > 0)
		status = til_fail(failure.status, "%s", failure.why);
	close(report[0]);
	process->running = !status;
	process->last_signal = 0;
	return status;
}

void process_signal(struct process *process, int number)
{
	if (!process->running)
		return;
	process->last_signal = number;
	kill(process->pid, number);
}

static pid_t parent_of(pid_t pid)
{
	char path[32], line[512];

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	FILE *file = fopen(path, "re");

	if (!file)
		return 0;
	line[fread(line, 1, sizeof(line) - 1, file)] = '\0';
	fclose(file);
	/* "PID (NAME) STATE PARENT ...", where the name may hold anything. */
	const char *name_end = strrchr(line, ')');

	return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

/* Kill this process's children. A child's pid is not reused until it is reaped, so no other process can be hit. */
static void kill_children(void)
{
	DIR *all = opendir("/proc");

	for (const struct dirent *entry; all && (entry = readdir(all));) {
		pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);

		if (pid > 0 && parent_of(pid) == getpid())
			kill(pid, SIGKILL);
	}
	if (all)
		closedir(all);
}

/* As the subreaper, this process inherits each generation when the one above has died. */
void kill_descendants(void)
{
	for (int waited_ms = 0; waited_ms < KILL_TIMEOUT_MS; waited_ms += 2) {
		pid_t reaped;

		while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0)
			continue;
		if (reaped < 0)
			return;
		kill_children();
		usleep(2000);
	}
	til_log(TIL_LOG_WARNING, "some of the job's processes are stuck in the kernel, and will end when it lets them");
}
