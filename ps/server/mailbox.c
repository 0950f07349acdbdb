/* Named tensors on their way from one worker to another, and the workers that wait for them. */
#include "server/state.h"

#include <search.h>
#include <stdio.h>
#include <string.h>

/* The queues for one sender, receiver and name. At most one of the two holds anything, and an empty slot is freed. */
struct ps_mailbox_slot {
	uint32_t from;
	uint32_t to;
	char name[TIL_PS_NAME_MAX];
	struct ps_call_queue tensors;
	struct ps_call_queue receives;
	LIST_ENTRY(ps_mailbox_slot) link;
};

static int compare_slots(const void *left, const void *right)
{
	const struct ps_mailbox_slot *a = left, *b = right;

	if (a->from != b->from)
		return a->from < b->from ? -1 : 1;
	if (a->to != b->to)
		return a->to < b->to ? -1 : 1;
	return strcmp(a->name, b->name);
}

/* The slot with the sender, receiver and name of @key, which is created if need be. NULL if out of memory. */
static struct ps_mailbox_slot *find_slot(struct ps_mailbox *mailbox, const struct ps_mailbox_slot *key)
{
	struct ps_mailbox_slot **found = tfind(key, &mailbox->tree, compare_slots), *slot;

	if (found)
		return *found;
	slot = malloc(sizeof(*slot));
	if (!slot || !tsearch(memcpy(slot, key, sizeof(*slot)), &mailbox->tree, compare_slots)) {
		free(slot);
		return NULL;
	}
	STAILQ_INIT(&slot->tensors);
	STAILQ_INIT(&slot->receives);
	LIST_INSERT_HEAD(&mailbox->slots, slot, link);
	return slot;
}

static void remove_if_empty(struct ps_mailbox *mailbox, struct ps_mailbox_slot *slot)
{
	if (!STAILQ_EMPTY(&slot->tensors) || !STAILQ_EMPTY(&slot->receives))
		return;
	tdelete(slot, &mailbox->tree, compare_slots);
	LIST_REMOVE(slot, link);
	free(slot);
}

static void release_tensor(void *context)
{
	ps_call_release(context);
}

static void match(struct ps_mailbox_slot *slot)
{
	while (!STAILQ_EMPTY(&slot->tensors) && !STAILQ_EMPTY(&slot->receives)) {
		struct ps_call *receive = ps_call_queue_pop(&slot->receives);
		struct ps_call *tensor = receive->exchange ? ps_call_queue_pop(&slot->tensors) : NULL;
		struct til_ps_message reply = {0};

		if (tensor)
			reply.parts[0] = tensor->incoming.message.parts[1];
		ps_call_answer(receive, &reply, tensor ? release_tensor : NULL, tensor);
	}
}

/* The shard, not the worker, ends a wait, so that a tensor is never sent to a request that has been given up. */
static void expire_receives(struct ps_shard *shard, struct ps_mailbox_slot *slot)
{
	struct ps_call_queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
	enum ps_peer_state sender = shard->peers[slot->from].state;
	bool gone = sender == PS_PEER_LEFT || sender == PS_PEER_DIED;
	char reason[TIL_ERROR_MAX];

	for (struct ps_call *receive; (receive = ps_call_queue_pop(&slot->receives));) {
		struct ps_exchange *exchange = receive->exchange;

		if (exchange && !exchange->wait.since_ns)
			exchange->wait.since_ns = shard->now_ns;
		if (exchange && !gone && shard->now_ns - exchange->wait.since_ns < exchange->header.count) {
			STAILQ_INSERT_TAIL(&waiting, receive, queued);
			ps_shard_arm_timer(shard, exchange->wait.since_ns + til_min(exchange->header.count, INT64_MAX));
			continue;
		}
		snprintf(reason, sizeof(reason), "worker %u has sent no tensor \"%s\" %s", slot->from, slot->name,
		         gone ? "and is no longer in the job" : "within the deadline");
		ps_call_fail(receive, gone ? -EPIPE : -ETIMEDOUT, reason);
	}
	STAILQ_CONCAT(&slot->receives, &waiting);
}

void ps_mailbox_handle_call(struct ps_shard *shard, struct ps_call *call)
{
	enum {
		FIRST_CHECK_NS = 1000000
	};
	const struct til_ps_part *name_part = &call->incoming.message.parts[0];
	bool puts = call->exchange->header.op == PS_OP_PUT;
	uint32_t caller = (uint32_t)call->incoming.worker, other = call->service;
	struct ps_mailbox_slot key = {.from = puts ? caller : other, .to = puts ? other : caller}, *slot;

	if (name_part->bytes >= sizeof(key.name) || other >= shard->options.worker_capacity) {
		ps_call_fail(call, -EPROTO, "a named tensor's name is too long, or its worker does not exist");
		return;
	}
	memcpy(key.name, name_part->data, name_part->bytes);
	slot = find_slot(&shard->mailbox, &key);
	if (!slot) {
		ps_call_fail(call, -ENOMEM, "the server has no memory for a named tensor");
		return;
	}
	if (puts) {
		call->references++;
		STAILQ_INSERT_TAIL(&slot->tensors, call, queued);
		ps_call_answer(call, NULL, NULL, NULL);
	} else {
		call->exchange->wait.since_ns = 0;
		STAILQ_INSERT_TAIL(&slot->receives, call, queued);
		ps_shard_arm_timer(shard, shard->now_ns + FIRST_CHECK_NS);
	}
	match(slot);
	remove_if_empty(&shard->mailbox, slot);
}

void ps_mailbox_on_timer(struct ps_shard *shard)
{
	for (struct ps_mailbox_slot *slot = LIST_FIRST(&shard->mailbox.slots), *next; slot; slot = next) {
		next = LIST_NEXT(slot, link);
		expire_receives(shard, slot);
		remove_if_empty(&shard->mailbox, slot);
	}
}

void ps_mailbox_destroy(struct ps_shard *shard)
{
	struct ps_mailbox_slot *slot;
	struct ps_call *call;

	LIST_FOREACH (slot, &shard->mailbox.slots, link) {
		while ((call = ps_call_queue_pop(&slot->tensors)))
			ps_call_release(call);
		while ((call = ps_call_queue_pop(&slot->receives)))
			ps_call_refuse(call, "the server is closing");
	}
	tdestroy(shard->mailbox.tree, free);
}
