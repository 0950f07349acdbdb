/*
 * When a loop's own thread looks whether the application has stayed away.
 *
 * Each look may preempt the application, and each nudge costs it a system call. So the thread looks often only after
 * applications that do leave work behind, and rarely at one that keeps coming back.
 */
#ifndef PS_STANDBY_H
#define PS_STANDBY_H

#include "node/threads.h"

struct ps_standby {
	atomic_bool hurried; /* It will look again soon. */
	atomic_bool wanted;  /* Work has been left behind since its last look. */
	atomic_bool pressed; /* The application has said that it is leaving. */
	atomic_uint nudges;  /* A futex. */

	/* The thread's own. */
	uint64_t first_nap_ns;
	uint64_t nap_ns;
	bool is_first_nap;
};

/* For the application's threads. */

/* Work may be left behind. */
static inline void ps_standby_hurry(struct ps_standby *standby)
{
	if (!atomic_load_explicit(&standby->wanted, memory_order_relaxed))
		standby->wanted = true;
	if (!standby->hurried) {
		standby->hurried = true;
		ps_futex_signal(&standby->nudges);
	}
}

/* Work is left behind. */
void ps_standby_press(struct ps_standby *standby);

/* For the loop's thread. */

void ps_standby_begin(struct ps_standby *standby);
/* Nap until a look is due, or @briefly. Returns false if it was nudged instead. @nudges is read beforehand. */
bool ps_standby_nap(struct ps_standby *standby, unsigned nudges, bool briefly);
/* The application had been there during the nap. */
void ps_standby_was_not_needed(struct ps_standby *standby, uint64_t longest_nap_ns);
/* The application had left work undone. */
void ps_standby_was_needed(struct ps_standby *standby);

#endif
