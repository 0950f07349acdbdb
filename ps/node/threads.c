#include "node/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define YIELDS_BEFORE_SLEEPING 100

void ps_futex_wait(atomic_uint *word, unsigned seen, uint64_t timeout_ns)
{
	struct timespec timeout = {(time_t)(timeout_ns / 1000000000), (long)(timeout_ns % 1000000000)};

	syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &timeout, NULL, 0);
}

void ps_futex_signal(atomic_uint *word)
{
	atomic_fetch_add(word, 1);
	syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void ps_back_off(unsigned attempt)
{
	if (attempt > PS_SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING)
		usleep(50);
	else if (attempt > PS_SPINS_BEFORE_YIELDING)
		sched_yield();
#if defined(__x86_64__)
	else
		__builtin_ia32_pause();
#endif
}

int ps_thread_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context)
{
	sigset_t all, callers;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);
	error = pthread_create(thread, NULL, run, context);
	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	if (error)
		return til_blame_address_space(
		        til_fail(-error, "cannot start a thread: %s; check ulimit -u", strerror(error)), 0);
	pthread_setname_np(*thread, name);
	return 0;
}
