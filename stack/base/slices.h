/* The lcore's side of tillite/background.h: it hands its core to background threads, a slice at a time. */
#ifndef TILLITE_BASE_SLICES_H
#define TILLITE_BASE_SLICES_H

#include <stdatomic.h>
#include <tillite/background.h>
#include <time.h>

/* One for each core. They are static, so that a background thread may outlive any lcore. */
struct slices {
	_Alignas(64) atomic_uint threads; /* Between til_background_begin() and _end() on this core. */
	atomic_uint waiting;              /* Those of them that wait for a slice. */
	atomic_int urgent_threads;        /* Those of them that have called til_background_set_urgent(). */
	atomic_bool expected;             /* A thread has been woken, and needs the core even to begin. */
	atomic_bool polled;               /* An lcore is awake here, and so will hand out slices. */
	atomic_uint granted;              /* The futex that background threads wait on. It counts slices. */
	atomic_uint returned;             /* The futex that the lcore waits on during a slice. */
	_Atomic clockid_t holder_clock;   /* The CPU clock of the latest thread to take a slice. */
	const char *_Atomic activity;     /* What that thread does. */
	_Atomic uint64_t ends_ns;         /* When the latest slice is, or was, over. */
	_Atomic uint64_t pause_ns;        /* How long to offer none, since the threads are blocked in the kernel. */
};

/* What til_pass_note() was last given on this thread. The end of a pass clears it. */
extern _Thread_local const char *pass_activity __attribute__((tls_model("initial-exec")));

/* The slices of the only core that this thread may use, or NULL if it may use several. */
struct slices *slices_of_this_thread(void);
/*
 * Call it between passes, if there are @threads or one is @expected.
 * @return What the core was lent for, or NULL if no slice was due.
 */
const char *slices_hand_out(struct slices *slices, bool has_work);
/* The lcore is about to sleep or to close, so background threads need not wait for it. */
void slices_leave(struct slices *slices);

#endif
