#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <tillite/base.h>
#include <unistd.h>

/* For this long after a warning is printed, identical ones are only counted. */
#define QUIET_NS UINT64_C(60000000000)

enum {
	LINE_BYTES = 2 * TIL_ERROR_MAX,
	RECENT_WARNINGS = 16
};

struct warning {
	uint64_t printed_ns; /* 0 while the slot is free. */
	uint64_t repeats;
	pid_t pid; /* A forked child must not report its parent's repeats. */
	char text[LINE_BYTES];
};

static atomic_int finest_level = TIL_LOG_INFO;
static char process_name[48];
static struct warning recent[RECENT_WARNINGS];
/* Only ever tried, never waited for: an lcore must not block, and a forked child may find it locked for good. */
static pthread_mutex_t recent_lock = PTHREAD_MUTEX_INITIALIZER;

void til_log_set_level(enum til_log_level level)
{
	finest_level = level;
}

void til_log_set_name(const char *name)
{
	snprintf(process_name, sizeof(process_name), " %s", name);
}

static void retire(struct warning *warning)
{
	if (warning->repeats && warning->pid == getpid())
		fprintf(stderr, "tillite%s: warning: %s (%llu more time%s)\n", process_name, warning->text,
		        (unsigned long long)warning->repeats, warning->repeats == 1 ? "" : "s");
	warning->printed_ns = warning->repeats = 0;
}

/* Returns true if @text has been counted as a repeat. Otherwise it takes the place of the oldest recent warning. */
static bool count_repeat(const char *text)
{
	struct warning *slot = recent;
	uint64_t now_ns = til_clock_ns();
	pid_t pid = getpid();

	for (struct warning *warning = recent; warning < recent + RECENT_WARNINGS; warning++) {
		if (now_ns - warning->printed_ns >= QUIET_NS || warning->pid != pid)
			retire(warning);
		if (warning->printed_ns && !strcmp(warning->text, text)) {
			warning->repeats++;
			return true;
		}
		if (warning->printed_ns < slot->printed_ns)
			slot = warning;
	}
	retire(slot);
	slot->printed_ns = now_ns;
	slot->pid = pid;
	snprintf(slot->text, sizeof(slot->text), "%s", text);
	return false;
}

__attribute__((destructor)) static void report_repeats(void)
{
	if (pthread_mutex_trylock(&recent_lock))
		return;
	for (struct warning *warning = recent; warning < recent + RECENT_WARNINGS; warning++)
		retire(warning);
	pthread_mutex_unlock(&recent_lock);
}

void til_log(enum til_log_level level, const char *format, ...)
{
	static const char *const prefixes[] = {"error: ", "warning: ", "", "debug: "};
	char line[LINE_BYTES];
	bool repeated = false;
	va_list arguments;

	if ((int)level > finest_level)
		return;
	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	if (level == TIL_LOG_WARNING && !pthread_mutex_trylock(&recent_lock)) {
		repeated = count_repeat(line);
		pthread_mutex_unlock(&recent_lock);
	}
	if (!repeated)
		fprintf(stderr, "tillite%s: %s%s\n", process_name, prefixes[level], line);
}

void til_reserve_standard_descriptors(void)
{
	int fd;

	while ((fd = open("/", O_PATH | O_CLOEXEC)) >= 0 && fd <= STDERR_FILENO)
		continue;
	if (fd >= 0)
		close(fd);
}
