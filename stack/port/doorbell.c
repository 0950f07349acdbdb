#include "port/doorbell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void doorbell_wake(struct doorbell *doorbell)
{
	uint32_t state = atomic_load(&doorbell->state);

	do {
		if (!(state & DOORBELL_ARMED))
			return;
	} while (!atomic_compare_exchange_weak(&doorbell->state, &state, (state | (DOORBELL_GENERATION - 1)) + 1));
	if (state & DOORBELL_ASLEEP)
		syscall(SYS_futex, &doorbell->state, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void doorbell_sleep(struct doorbell *doorbell, uint32_t ticket, uint64_t until_ns)
{
	struct timespec until = {.tv_sec = (time_t)(until_ns / 1000000000), .tv_nsec = (long)(until_ns % 1000000000)};
	uint32_t asleep = ticket | DOORBELL_ASLEEP;

	atomic_compare_exchange_strong(&doorbell->state, &ticket, asleep);
	syscall(SYS_futex, &doorbell->state, FUTEX_WAIT_BITSET, asleep, &until, NULL, FUTEX_BITSET_MATCH_ANY);
}
