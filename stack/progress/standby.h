/*
 * Decides how often the progress thread checks for work that the application has left unfinished.
 *
 * Each check may preempt the application, and waking the thread costs the application a system call. So the thread
 * checks often while the application does leave work behind, and ever more rarely while it keeps polling for itself.
 */
#ifndef PROGRESS_STANDBY_H
#define PROGRESS_STANDBY_H

#include "base/futex.h"
#include <tillite/base.h>

/*
 * The application only raises the state, with the loop's lock held. The progress thread only lowers it.
 *
 *   From             Call                 To            Effect
 *   LONG_SLEEP       standby_request()    REQUESTED     wakes the thread
 *   SHORT_SLEEP      standby_request()    REQUESTED     none: the thread is about to check anyway
 *   any but URGENT   standby_demand()     URGENT        wakes the thread
 *   URGENT           standby_sleep()      SHORT_SLEEP   the interval becomes the shortest
 *   REQUESTED        standby_sleep()      SHORT_SLEEP   the interval is capped at a short one
 *   either SLEEP     standby_sleep()      either SLEEP  by the length of this sleep
 */
enum standby_state {
	STANDBY_LONG_SLEEP,
	STANDBY_SHORT_SLEEP,
	STANDBY_REQUESTED,
	STANDBY_URGENT
};

struct standby {
	_Atomic enum standby_state state;
	atomic_uint wakeups; /* The futex that the progress thread sleeps on. */

	/* Only the progress thread uses these. */
	uint64_t first_interval_ns; /* What the next standby starts with. */
	uint64_t interval_ns;
	bool is_first_check;
	bool found_nothing; /* In its latest turn at polling. */
};

/* For the application: work may be left unfinished, so check soon. */
void standby_request(struct standby *standby);
/* For the application: work is left unfinished, so check as soon as possible. */
void standby_demand(struct standby *standby);

/* The rest are for the progress thread. */

void standby_begin(struct standby *standby);
/*
 * Sleep for the interval or, if @briefly, the shortest one. @wakeups is the futex's value from before the caller
 * tested its reasons not to sleep. Returns false if the thread was woken early, which begins the standby again.
 */
bool standby_sleep(struct standby *standby, unsigned wakeups, bool briefly);
/* A check found that the application is still polling: lengthen the interval. */
void standby_back_off(struct standby *standby, uint64_t longest_interval_ns);
/* The thread took over and found work: start the next standby with the shortest interval. */
void standby_found_work(struct standby *standby);
/*
 * Whether to wait for a whole interval without a pass before taking over, and not only for the shortest. Taking over in
 * vain is costly, because the application's next request must then wake the thread, which preempts it.
 */
bool standby_can_wait(const struct standby *standby);
/* Say whether the thread had any work in its previous turn at polling. If not, later standbys start longer. */
void standby_review_turn(struct standby *standby, bool had_work);

#endif
