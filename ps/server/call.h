/*
 * A call or named tensor that has arrived. It is reference-counted, so its bytes can outlive its answer and its shard.
 */
#ifndef PS_CALL_H
#define PS_CALL_H

#include <stdatomic.h>
#include <sys/queue.h>
#include <tillite/ps_call.h>

struct ps_call {
	struct til_ps_incoming incoming; /* First, so that each pointer converts to the other. */
	uint32_t service;
	atomic_uint references;
	void *_Atomic host;           /* The shard's context while the call is unanswered and the shard exists. */
	struct ps_exchange *exchange; /* NULL once answered, or if its worker has gone. */
	LIST_ENTRY(ps_call) unanswered;
	STAILQ_ENTRY(ps_call) queued; /* For the host's or the mailbox's queues. */
};

STAILQ_HEAD(ps_call_queue, ps_call);

/* NULL if it is empty. */
static inline struct ps_call *ps_call_queue_pop(struct ps_call_queue *queue)
{
	struct ps_call *call = STAILQ_FIRST(queue);

	if (call)
		STAILQ_REMOVE_HEAD(queue, queued);
	return call;
}

/* These implement til_ps_reply() and til_ps_refuse(). Both release the host's reference. */
int ps_call_answer(struct ps_call *call, const struct til_ps_message *reply, void (*sent)(void *context),
                   void *context);
void ps_call_refuse(struct ps_call *call, const char *reason);
/* Drop one reference. May be called from any thread. */
void ps_call_release(struct ps_call *call);

#endif
