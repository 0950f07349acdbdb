/* Named tensors on their way from one worker to another, and the workers that wait for them. */
#include "server/replica/replica.h"

#include <search.h>
#include <stdio.h>
#include <string.h>

/*
 * The queues for one sender, receiver and name. At most one of the two holds anything, and an empty slot is freed.
 * The slot of PS_FROM_ANYONE has no tensors. It lists the other slots of its receiver and name that do, oldest first.
 */
struct ps_mailbox_slot {
	uint32_t from;
	uint32_t to;
	char name[TIL_PS_NAME_MAX];
	struct ps_call_queue tensors;
	struct ps_exchange_list receives;
	TAILQ_HEAD(, ps_mailbox_slot) senders;
	struct ps_mailbox_slot *anyone; /* The slot that lists this one, or NULL. */
	TAILQ_ENTRY(ps_mailbox_slot) sender_link;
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

/* The slot of sender @from and the receiver and name of @key, which is created if need be. NULL if out of memory. */
static struct ps_mailbox_slot *find_slot(struct ps_mailbox *mailbox, struct ps_mailbox_slot *key, uint32_t from)
{
	struct ps_mailbox_slot **found, *slot;

	key->from = from;
	found = tfind(key, &mailbox->tree, compare_slots);
	if (found)
		return *found;
	slot = malloc(sizeof(*slot));
	if (!slot || !tsearch(memcpy(slot, key, sizeof(*slot)), &mailbox->tree, compare_slots)) {
		free(slot);
		return NULL;
	}
	STAILQ_INIT(&slot->tensors);
	TAILQ_INIT(&slot->receives);
	TAILQ_INIT(&slot->senders);
	LIST_INSERT_HEAD(&mailbox->slots, slot, link);
	return slot;
}

static void remove_if_empty(struct ps_mailbox *mailbox, struct ps_mailbox_slot *slot)
{
	if (!STAILQ_EMPTY(&slot->tensors) || !TAILQ_EMPTY(&slot->receives) || !TAILQ_EMPTY(&slot->senders))
		return;
	tdelete(slot, &mailbox->tree, compare_slots);
	LIST_REMOVE(slot, link);
	free(slot);
}

void ps_mailbox_answer(struct ps_exchange *receive, uint32_t sender, struct ps_call *tensor)
{
	receive->header.target = sender;
	receive->reply.in_parts = true;
	ps_tensor_answer(receive, tensor, 0, ps_tensor_bytes(tensor).bytes);
}

/* @slot is the sender's. */
static void deliver(struct ps_mailbox_slot *slot, struct ps_exchange *receive)
{
	struct ps_call *tensor = ps_call_queue_pop(&slot->tensors);

	if (receive->connection->shard->log)
		ps_log_mailbox(receive->connection->shard, PS_RECORD_TAKEN, slot->from, slot->to, slot->name);
	if (receive->body.progress) {
		ps_progress_edit(receive)->number = slot->from;
		ps_progress_keep(receive, tensor);
	}
	ps_mailbox_answer(receive, slot->from, tensor);
	ps_call_release(tensor);
}

/* Give the sender's next tensor to the earliest receive that may take it. The sender then goes last in line. */
static void match(struct ps_mailbox_slot *slot, struct ps_mailbox_slot *anyone)
{
	struct ps_exchange *named = TAILQ_FIRST(&slot->receives), *any = TAILQ_FIRST(&anyone->receives);

	if (!STAILQ_EMPTY(&slot->tensors) && (named || any)) {
		deliver(slot, named && (!any || named->offset < any->offset) ? named : any);
		if (slot->anyone)
			TAILQ_REMOVE(&anyone->senders, slot, sender_link);
		slot->anyone = NULL;
	}
	if (!STAILQ_EMPTY(&slot->tensors) && !slot->anyone) {
		TAILQ_INSERT_TAIL(&anyone->senders, slot, sender_link);
		slot->anyone = anyone;
	}
}

static void fail_receive(struct ps_exchange *receive, int error, const char *ending)
{
	const struct ps_mailbox_slot *slot = receive->slot;
	char sender[32] = "no worker has sent a";

	if (slot->from != PS_FROM_ANYONE)
		snprintf(sender, sizeof(sender), "worker %u has sent no", slot->from);
	ps_exchange_fail(receive, error, "%s tensor \"%s\" %s", sender, slot->name, ending);
}

/* The shard, not the worker, ends a wait, so that a tensor is never sent to a request that has been given up. */
static void time_out(struct ps_exchange *receive)
{
	struct ps_mailbox *mailbox = &receive->connection->shard->mailbox;
	struct ps_mailbox_slot *slot = receive->slot;

	fail_receive(receive, -ETIMEDOUT, "within the deadline");
	remove_if_empty(mailbox, slot);
}

static void fail_if_sender_is_gone(const struct ps_shard *shard, struct ps_mailbox_slot *slot)
{
	enum ps_peer_state sender = slot->from == PS_FROM_ANYONE ? PS_PEER_PRESENT : shard->peers[slot->from].state;

	while ((sender == PS_PEER_LEFT || sender == PS_PEER_DIED) && !TAILQ_EMPTY(&slot->receives))
		fail_receive(TAILQ_FIRST(&slot->receives), -EPIPE, "and is no longer in the job");
}

static void log_tensor(const struct ps_shard *shard, const struct ps_mailbox_slot *slot, const struct ps_call *tensor)
{
	ps_log_tensor(shard, tensor);
	ps_log_mailbox(shard, PS_RECORD_SENT, slot->from, slot->to, slot->name);
}

static void add_tensor(const struct ps_shard *shard, struct ps_mailbox_slot *slot, struct ps_call *call)
{
	if (shard->log)
		log_tensor(shard, slot, call);
	call->references++;
	STAILQ_INSERT_TAIL(&slot->tensors, call, queued);
	ps_call_answer(call, NULL, NULL, NULL);
}

static void add_receive(struct ps_mailbox *mailbox, struct ps_mailbox_slot *slot, struct ps_call *call)
{
	struct ps_exchange *receive = ps_call_take_exchange(call);

	ps_call_release(call);
	receive->slot = slot;
	receive->offset = mailbox->receives++;
	ps_exchange_wait(receive, &slot->receives);
	ps_exchange_set_deadline(receive, receive->header.count, time_out);
}

static void receive_from_anyone(struct ps_mailbox *mailbox, struct ps_mailbox_slot *anyone, struct ps_call *call)
{
	struct ps_mailbox_slot *sender = TAILQ_FIRST(&anyone->senders);

	add_receive(mailbox, anyone, call);
	if (sender) {
		match(sender, anyone);
		remove_if_empty(mailbox, sender);
	}
}

static void cancel_receives(struct ps_mailbox_slot *anyone, struct ps_call *call)
{
	while (!TAILQ_EMPTY(&anyone->receives))
		fail_receive(TAILQ_FIRST(&anyone->receives), -EPIPE,
		             "and the group's other members are no longer in the job");
	ps_call_answer(call, NULL, NULL, NULL);
}

void ps_mailbox_handle_call(struct ps_shard *shard, struct ps_call *call)
{
	const struct til_ps_part *name_part = &call->incoming.message.parts[0];
	bool puts = call->exchange->header.op == PS_OP_PUT;
	uint32_t caller = (uint32_t)call->incoming.worker, other = call->service;
	bool names_worker = puts || other < PS_FROM_NOBODY;
	struct ps_mailbox_slot key = {.to = puts ? other : caller}, *anyone, *slot = NULL;
	struct ps_mailbox *mailbox = &shard->mailbox;

	if (name_part->bytes >= sizeof(key.name) || (names_worker && other >= shard->options.worker_capacity)) {
		ps_call_fail(call, -EPROTO, "a named tensor's name is too long, or its worker does not exist");
		return;
	}
	memcpy(key.name, name_part->data, name_part->bytes);
	anyone = find_slot(mailbox, &key, PS_FROM_ANYONE);
	if (!anyone || (names_worker && !(slot = find_slot(mailbox, &key, puts ? caller : other))))
		ps_call_fail(call, -ENOMEM, "the server has no memory for a named tensor");
	else if (puts)
		add_tensor(shard, slot, call);
	else if (slot)
		add_receive(mailbox, slot, call);
	else if (other == PS_FROM_ANYONE)
		receive_from_anyone(mailbox, anyone, call);
	else
		cancel_receives(anyone, call);
	if (slot) {
		match(slot, anyone);
		fail_if_sender_is_gone(shard, slot);
		remove_if_empty(mailbox, slot);
	}
	if (anyone)
		remove_if_empty(mailbox, anyone);
}

void ps_mailbox_log_all(const struct ps_shard *shard)
{
	const struct ps_mailbox_slot *slot;
	const struct ps_call *tensor;

	LIST_FOREACH (slot, &shard->mailbox.slots, link)
		STAILQ_FOREACH (tensor, &slot->tensors, queued)
			log_tensor(shard, slot, tensor);
}

static struct ps_mailbox_slot *find_named(struct ps_mailbox *mailbox, uint32_t from, uint32_t to, const char *name)
{
	struct ps_mailbox_slot key = {.to = to};

	snprintf(key.name, sizeof(key.name), "%s", name);
	return find_slot(mailbox, &key, from);
}

int ps_mailbox_add(struct ps_shard *shard, uint32_t from, uint32_t to, const char *name, struct ps_call *tensor)
{
	struct ps_mailbox_slot *anyone = find_named(&shard->mailbox, PS_FROM_ANYONE, to, name);
	struct ps_mailbox_slot *slot = anyone ? find_named(&shard->mailbox, from, to, name) : NULL;

	if (!slot)
		return til_fail(-ENOMEM, "the server has no memory for a named tensor");
	tensor->references++;
	STAILQ_INSERT_TAIL(&slot->tensors, tensor, queued);
	match(slot, anyone);
	return 0;
}

struct ps_call *ps_mailbox_remove(struct ps_shard *shard, uint32_t from, uint32_t to, const char *name)
{
	struct ps_mailbox_slot *slot = find_named(&shard->mailbox, from, to, name),
	                       *anyone = slot ? slot->anyone : NULL;

	if (!anyone)
		return NULL;

	struct ps_call *tensor = ps_call_queue_pop(&slot->tensors);

	TAILQ_REMOVE(&anyone->senders, slot, sender_link);
	slot->anyone = NULL;
	match(slot, anyone);
	remove_if_empty(&shard->mailbox, slot);
	remove_if_empty(&shard->mailbox, anyone);
	return tensor;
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
