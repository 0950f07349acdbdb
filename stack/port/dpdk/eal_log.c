#include "port/dpdk/eal.h"

#include <pthread.h>
#include <rte_log.h>
#include <stdlib.h>
#include <string.h>

enum {
	REASON_MAX = 240
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char errors[REASON_MAX];

/* The first errors are kept rather than the last: they give the cause, and later ones its consequences. */
static ssize_t take_line(void *cookie, const char *text, size_t size)
{
	int length = (int)size;

	(void)cookie;
	while (length > 0 && (text[length - 1] == '\n' || text[length - 1] == '.'))
		length--;
	til_log(TIL_LOG_DEBUG, "DPDK: %.*s", length, text);
	if (rte_log_cur_msg_loglevel() <= (int)RTE_LOG_ERR) {
		pthread_mutex_lock(&lock);

		size_t used = strlen(errors);

		snprintf(errors + used, sizeof(errors) - used, "%s%.*s", used ? "; " : "", length, text);
		pthread_mutex_unlock(&lock);
	}
	return (ssize_t)size;
}

void eal_log_divert(void)
{
	FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = take_line});

	if (stream)
		rte_openlog_stream(stream);
}

void eal_log_forget(void)
{
	pthread_mutex_lock(&lock);
	errors[0] = '\0';
	pthread_mutex_unlock(&lock);
}

const char *eal_reason(int code)
{
	static _Thread_local char reason[REASON_MAX];

	pthread_mutex_lock(&lock);
	snprintf(reason, sizeof(reason), "%s", errors[0] ? errors : strerror(abs(code)));
	errors[0] = '\0';
	pthread_mutex_unlock(&lock);
	return reason;
}
