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
	struct ps_exchange_list receives;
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
	TAILQ_INIT(&slot->receives);
	LIST_INSERT_HEAD(&mailbox->slots, slot, link);
	return slot;
}

static void remove_if_empty(struct ps_mailbox *mailbox, struct ps_mailbox_slot *slot)
{
	if (!STAILQ_EMPTY(&slot->tensors) || !TAILQ_EMPTY(&slot->receives))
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
	while (!STAILQ_EMPTY(&slot->tensors) && !TAILQ_EMPTY(&slot->receives)) {
		struct ps_exchange *receive = TAILQ_FIRST(&slot->receives);
		struct ps_call *tensor = ps_call_queue_pop(&slot->tensors);

		memset(receive->sources, 0, sizeof(receive->sources));
		receive->sources[0] = tensor->incoming.message.parts[1];
		receive->reply.bytes = receive->sources[0].bytes;
		receive->reply.in_parts = true;
		receive->cleanup = (struct ps_cleanup){release_tensor, tensor};
		ps_exchange_finish(receive);
	}
}

/* The shard, not the worker, ends a wait, so that a tensor is never sent to a request that has been given up. */
static void time_out(struct ps_exchange *receive)
{
	struct ps_mailbox *mailbox = &receive->connection->shard->mailbox;
	struct ps_mailbox_slot *slot = receive->slot;

	ps_exchange_fail(receive, -ETIMEDOUT, "worker %u has sent no tensor \"%s\" within the deadline", slot->from,
	                 slot->name);
	remove_if_empty(mailbox, slot);
}

static void fail_if_sender_is_gone(const struct ps_shard *shard, struct ps_mailbox_slot *slot)
{
	enum ps_peer_state sender = shard->peers[slot->from].state;

	while ((sender == PS_PEER_LEFT || sender == PS_PEER_DIED) && !TAILQ_EMPTY(&slot->receives))
		ps_exchange_fail(TAILQ_FIRST(&slot->receives), -EPIPE,
		                 "worker %u has sent no tensor \"%s\" and is no longer in the job", slot->from,
		                 slot->name);
}

void ps_mailbox_handle_call(struct ps_shard *shard, struct ps_call *call)
{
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
		struct ps_exchange *receive = ps_call_take_exchange(call);

		ps_call_release(call);
		receive->slot = slot;
		ps_exchange_wait(receive, &slot->receives);
		ps_exchange_set_deadline(receive, receive->header.count, time_out);
	}
	match(slot);
	fail_if_sender_is_gone(shard, slot);
	remove_if_empty(&shard->mailbox, slot);
}

/* This also frees the slots that the departed worker's own receives have left empty. */
void ps_mailbox_worker_gone(struct ps_shard *shard)
{
	for (struct ps_mailbox_slot *slot = LIST_FIRST(&shard->mailbox.slots), *next; slot; slot = next) {
		next = LIST_NEXT(slot, link);
		fail_if_sender_is_gone(shard, slot);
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
		assert(TAILQ_EMPTY(&slot->receives));
	}
	tdestroy(shard->mailbox.tree, free);
}
