/**
 * @file A poll loop that several threads share: its lock, and a progress thread that polls while nobody else does.
 *
 * A thread that waits polls the loop itself, so that no hand-off adds to its latency. It is the leader. Further
 * threads that wait are followers, which sleep until they are woken or the leader returns. The progress thread is on
 * standby while the application keeps polling, and takes over when it stops. The lock is dropped between passes.
 *
 *     til_progress_lock(progress);
 *     post_a_request();
 *     status = til_progress_wait(progress, &(struct til_wait){has_completed, request, TIL_NEVER});
 *     til_progress_unlock(progress);
 */
#ifndef TILLITE_PROGRESS_H
#define TILLITE_PROGRESS_H

#include <tillite/engine.h>

TIL_BEGIN_DECLS

struct til_progress;

/** The functions get `context`, and run with the lock held unless their comment says otherwise. */
struct til_progress_options {
	size_t size;             /**< sizeof(struct til_progress_options). */
	struct til_lcore *lcore; /**< What `poll` polls. NULL for another device, which needs `sleep` and `wake`. */
	bool dedicated;          /**< No application computes beside the progress thread, so it may pin and spin. */
	void *context;

	/** Make one pass, set @p now_ns, and return how much work it did. It may drop the lock and take it again. */
	unsigned (*poll)(void *context, uint64_t *now_ns);
	/** When the next pass is due if no frame comes, or TIL_NEVER. The lcore's own timers are already counted. */
	uint64_t (*next_deadline)(void *context);
	/** Whether the application has a transfer under way that needs many more passes. */
	bool (*is_streaming)(void *context);
	/** Whether answers to peers remain to be sent. NULL if the loop serves no peer's requests. */
	bool (*is_answering)(void *context);

	/** Sleep until the device has an event, `wake` is called or @p timeout_ns passes. The lock is not held. */
	void (*sleep)(void *context, uint64_t timeout_ns);
	/** End the current or next `sleep`. */
	void (*wake)(void *context);

	/** Optional. An interruptible wait calls it every 50 ms, without the lock, and ends if it returns true. */
	bool (*interrupted)(void *interrupted_context);
	void *interrupted_context;

	/** Start no progress thread. The owner makes the passes in its place, and is woken where that would be. */
	bool has_no_thread;
};

/**
 * Create the lock and start the progress thread. @p progress is set before the first pass.
 *
 * @retval -EINVAL A function that the options need is NULL.
 * @retval -ENOMEM There is no memory, or the system refuses a thread.
 */
TIL_API int til_progress_start(const struct til_progress_options *options, struct til_progress **progress);
/** End the progress thread. Call it once, without the lock, when no thread waits. The lock stays usable. */
TIL_API void til_progress_stop(struct til_progress *progress);
/** Call it after til_progress_stop(). Both ignore NULL. */
TIL_API void til_progress_free(struct til_progress *progress);

/** The lock spins, then yields, then sleeps. It is not recursive. Every call below needs it held. */
TIL_API void til_progress_lock(struct til_progress *progress);
TIL_API void til_progress_unlock(struct til_progress *progress);

/** Make one pass on this thread, and put the progress thread on standby. @return How much work the pass did. */
TIL_API unsigned til_progress_poll(struct til_progress *progress);

struct til_wait {
	bool (*ready)(void *context);
	void *context;
	uint64_t timeout_ns; /**< Or TIL_NEVER. Even 0 allows one pass. */
	bool interruptible;
	bool unlocked; /**< Call `ready` with the lock dropped, as it is the user's code. */
};

/**
 * Lead or follow until `ready` returns true. Whoever makes it true for another thread must call til_progress_wake().
 *
 * @retval -EAGAIN The timeout passed, not counting time for which the process was suspended.
 *                 til_last_error() is not set.
 * @retval -EINTR  The options' `interrupted` returned true.
 */
TIL_API int til_progress_wait(struct til_progress *progress, const struct til_wait *wait);

enum til_wake {
	TIL_WAKE_LEADER,  /**< It makes a pass, and tests its condition. */
	TIL_WAKE_WAITERS, /**< The leader and the followers. */
	TIL_WAKE_ALL      /**< Those, and the progress thread unless it is on standby. */
};

/** Wake threads that sleep between passes. It makes no system call unless one does. */
TIL_API void til_progress_wake(struct til_progress *progress, enum til_wake whom);

/** How soon a progress thread on standby checks whether the application has stopped polling. */
enum til_handoff {
	TIL_HANDOFF_LAZY,   /**< At its next routine check: within 8 ms, or 64 ms if the lcore only ever spins. */
	TIL_HANDOFF_STREAM, /**< Within 1.6 ms. For a long transfer, which the caller may follow with more. */
	TIL_HANDOFF_URGENT  /**< After about 0.1 ms, for a system call. The caller is about to block elsewhere. */
};

/** Have another thread finish work that the caller has posted and will not wait for now. */
TIL_API void til_progress_hand_off(struct til_progress *progress, enum til_handoff urgency);
/** Whether nobody is polling: there is no leader, and the progress thread is on standby. */
TIL_API bool til_progress_is_unattended(const struct til_progress *progress);

TIL_END_DECLS

#endif
