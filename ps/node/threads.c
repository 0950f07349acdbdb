#include "node/threads.h"

#include "protocol/nanoseconds.h"
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#define YIELDS_BEFORE_SLEEPING 100

void ps_futex_wait(atomic_uint *word, unsigned seen, uint64_t timeout_ns)
{
	struct timespec timeout = ps_timespec(timeout_ns);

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
