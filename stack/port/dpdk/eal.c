#include "port/dpdk/eal.h"
#include "port/dpdk/eal_arguments.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <tillite/host.h>
#include <unistd.h>

enum {
	BASE_HEAP = 32 * MIB,
	DRIVERS_ADDRESS_SPACE = 160 * MIB
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t started_in;
static enum eal_mode started_as;
static int failure;
static char failure_text[TIL_ERROR_MAX];

static void lock_before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void install_fork_handlers(void)
{
	pthread_atfork(lock_before_fork, eal_unlock, eal_unlock);
}

void eal_lock(void)
{
	static pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;

	pthread_once(&fork_handlers, install_fork_handlers);
	pthread_mutex_lock(&lock);
	eal_log_forget();
}

void eal_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static int check_hugepages(const struct til_settings *settings, const struct eal_needs *needs, uint64_t heap)
{
	uint64_t available = til_host_free_hugepages(settings, needs->numa_node);
	char place[32] = "";

	if (eal_arguments_have("--no-huge") || available >= heap)
		return 0;
	if (needs->numa_node >= 0)
		snprintf(place, sizeof(place), " on NUMA node %d", needs->numa_node);
	return til_fail(-ENOMEM,
	                "%s hugepages: DPDK needs %" PRIu64 " MiB%s and %" PRIu64
	                " MiB are free; reserve them with `tillite setup --apply`, or lower the setting `memory`",
	                available ? "too few" : "no", heap / MIB, place, available / MIB);
}

/* DPDK aborts, or names no cause, when it meets one of these limits. */
static int check_limits(uint64_t heap)
{
	uint64_t need = heap + DRIVERS_ADDRESS_SPACE;
	struct rlimit limit;

	if (eal_arguments_have("--no-huge") && getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < heap)
		return til_fail(-ENOMEM,
		                "DPDK's memory is a file of %" PRIu64 " MiB, but files are limited to %" PRIu64
		                " MiB; raise ulimit -f, or lower the setting `memory`",
		                heap / MIB, (uint64_t)limit.rlim_cur / MIB);
	if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY)
		return 0;

	void *trial = mmap(NULL, need, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (trial != MAP_FAILED)
		return munmap(trial, need);
	return til_fail(-ENOMEM,
	                "DPDK needs %" PRIu64 " MiB more address space than this process has, but the limit is %" PRIu64
	                " MiB in all; raise ulimit -v, or lower the setting `memory`",
	                need / MIB, (uint64_t)limit.rlim_cur / MIB);
}

/* DPDK aborts the process if its interrupt thread cannot open a descriptor. */
static int check_descriptors(void)
{
	enum {
		NEEDED_DESCRIPTORS = 16
	};
	int fds[NEEDED_DESCRIPTORS], count = 0;

	while (count < NEEDED_DESCRIPTORS && (fds[count] = open("/", O_PATH | O_CLOEXEC)) >= 0)
		count++;
	for (int i = 0; i < count; i++)
		close(fds[i]);
	if (count < NEEDED_DESCRIPTORS)
		return til_fail(-EMFILE, "DPDK needs %d free descriptors and this process has %d", NEEDED_DESCRIPTORS,
		                count);
	return 0;
}

/* On a thread of its own, which DPDK pins and whose blocked signals DPDK's threads inherit. */
static void *initialise(void *result)
{
	int count;
	char **words = eal_arguments(&count);

	*(int *)result = rte_eal_init(count, words) < 0 ? -(rte_errno ? rte_errno : EINVAL) : 0;
	return NULL;
}

/* DPDK makes the folder even when it has nothing to put there. */
static void remove_empty_runtime_folder(void)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s", rte_eal_get_runtime_dir());
	if (eal_arguments_have("--no-telemetry") && eal_arguments_have("--file-prefix=tillite") && rmdir(path) == 0)
		rmdir(dirname(path));
}

static int check_started(const struct eal_needs *needs)
{
	if (started_in != getpid())
		return til_fail(-ECHILD, "DPDK cannot run in a process forked after it started; "
		                         "fork before opening tillite, or start the child with exec");
	if (failure)
		return til_fail(failure, "%s", failure_text);
	if (needs->mode != EAL_VIRTUAL && needs->mode != started_as)
		return til_fail(-EALREADY, "this process started DPDK for another profile, and DPDK starts only once; "
		                           "give all its engines the same profile");
	return 0;
}

int eal_start(const struct til_settings *settings, const struct eal_needs *needs)
{
	uint64_t heap = til_settings_given(settings, "memory") ? (uint64_t)til_settings_number(settings, "memory")
	                                                       : BASE_HEAP + needs->buffer_bytes;
	pthread_t thread;
	int status;

	if (started_in)
		return check_started(needs);
	if ((status = eal_arguments_build(settings, needs, heap)) ||
	    (status = check_hugepages(settings, needs, heap)) || (status = eal_arguments_check_cpu(settings, needs)) ||
	    (status = check_limits(heap)) || (status = check_descriptors()))
		return status;
	eal_log_divert();
	if ((status = til_thread_start(&thread, "til-eal", initialise, &failure)))
		return status;
	pthread_join(thread, NULL);
	started_in = getpid();
	started_as = needs->mode;
	remove_empty_runtime_folder();
	if (failure)
		snprintf(failure_text, sizeof(failure_text),
		         "DPDK did not start: %s; check the settings `eal-args` and `memory`, and ulimit -v and -l",
		         eal_reason(failure));
	eal_log_forget();
	return check_started(needs);
}
