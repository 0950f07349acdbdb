/* Named tensors on their way from one worker to another, and the workers that wait for them. */
#include "server/state.h"

#include <stdio.h>
#include <string.h>

enum {
	FIRST_BUCKETS = 64
};

/* One sender, receiver and name. It holds tensors or takers, never both, and goes when it is empty. */
struct slot {
	struct slot *next;
	uint64_t hash;
	uint32_t from;
	uint32_t to;
	struct ps_call_queue tensors;
	struct ps_call_queue takers;
	char name[TIL_PS_NAME_MAX];
};

struct ps_mailbox {
	struct slot **buckets;
	size_t bucket_count;
	size_t slot_count;
};

static int grow(struct ps_mailbox *mailbox)
{
	size_t count = mailbox->bucket_count ? mailbox->bucket_count * 2 : FIRST_BUCKETS;
	struct slot **buckets = calloc(count, sizeof(struct slot *));

	if (!buckets)
		return -ENOMEM;
	for (size_t bucket = 0; bucket < mailbox->bucket_count; bucket++) {
		for (struct slot *slot = mailbox->buckets[bucket], *next; slot; slot = next) {
			next = slot->next;
			slot->next = buckets[slot->hash & (count - 1)];
			buckets[slot->hash & (count - 1)] = slot;
		}
	}
	free(mailbox->buckets);
	mailbox->buckets = buckets;
	mailbox->bucket_count = count;
	return 0;
}

/* Returns the link that points to the slot, which is made if need be. */
static struct slot **find_slot(struct ps_shard *shard, uint32_t from, uint32_t to, const char *name)
{
	uint64_t hash = ps_hash_id((uint64_t)from << 32 | to);
	struct ps_mailbox *mailbox = shard->mailbox;
	struct slot **link;

	if (!mailbox && !(mailbox = shard->mailbox = calloc(1, sizeof(*mailbox))))
		return NULL;
	if (mailbox->slot_count == mailbox->bucket_count && grow(mailbox))
		return NULL;
	for (const char *letter = name; *letter; letter++)
		hash = ps_hash_id(hash + (uint8_t)*letter);
	for (link = &mailbox->buckets[hash & (mailbox->bucket_count - 1)]; *link; link = &(*link)->next)
		if ((*link)->from == from && (*link)->to == to && !strcmp((*link)->name, name))
			return link;
	*link = malloc(sizeof(**link));
	if (!*link)
		return NULL;
	**link = (struct slot){.hash = hash, .from = from, .to = to};
	STAILQ_INIT(&(*link)->tensors);
	STAILQ_INIT(&(*link)->takers);
	snprintf((*link)->name, sizeof((*link)->name), "%s", name);
	mailbox->slot_count++;
	return link;
}

static bool remove_if_empty(struct ps_mailbox *mailbox, struct slot **link)
{
	struct slot *slot = *link;

	if (!STAILQ_EMPTY(&slot->tensors) || !STAILQ_EMPTY(&slot->takers))
		return false;
	*link = slot->next;
	mailbox->slot_count--;
	free(slot);
	return true;
}

static void release_tensor(void *context)
{
	ps_call_release(context);
}

static void match(struct slot *slot)
{
	while (!STAILQ_EMPTY(&slot->tensors) && !STAILQ_EMPTY(&slot->takers)) {
		struct ps_call *taker = ps_call_queue_pop(&slot->takers);
		struct ps_call *tensor = taker->exchange ? ps_call_queue_pop(&slot->tensors) : NULL;
		struct til_ps_message reply = {0};

		if (tensor)
			reply.parts[0] = tensor->incoming.message.parts[1];
		ps_call_answer(taker, &reply, tensor ? release_tensor : NULL, tensor);
	}
}

/* The shard, not the worker, ends a wait, so that a tensor is never sent to a request that has been given up. */
static void review_takers(struct ps_shard *shard, struct slot *slot)
{
	struct ps_call_queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
	enum ps_standing sender = shard->peers[slot->from].standing;
	bool gone = sender == PS_LEFT || sender == PS_DIED;
	char reason[TIL_ERROR_MAX];

	for (struct ps_call *taker; (taker = ps_call_queue_pop(&slot->takers));) {
		struct ps_exchange *exchange = taker->exchange;

		if (exchange && !exchange->since_ns)
			exchange->since_ns = shard->now_ns;
		if (exchange && !gone && shard->now_ns - exchange->since_ns < exchange->head.count) {
			STAILQ_INSERT_TAIL(&waiting, taker, queued);
			ps_shard_review_by(shard, exchange->since_ns + til_min(exchange->head.count, INT64_MAX));
			continue;
		}
		snprintf(reason, sizeof(reason), "worker %u has sent no tensor \"%s\" %s", slot->from, slot->name,
		         gone ? "and is no longer in the job" : "within the deadline");
		ps_call_fail(taker, gone ? -EPIPE : -ETIMEDOUT, reason);
	}
	STAILQ_CONCAT(&slot->takers, &waiting);
}

void ps_mailbox_take_call(struct ps_shard *shard, struct ps_call *call)
{
	enum {
		FIRST_REVIEW_NS = 1000000
	};
	const struct til_ps_part *name_part = &call->incoming.message.parts[0];
	bool puts = call->exchange->head.op == PS_OP_PUT;
	uint32_t caller = (uint32_t)call->incoming.worker, other = call->service;
	char name[TIL_PS_NAME_MAX] = "";
	struct slot **link;

	if (name_part->bytes >= sizeof(name) || other >= shard->options.worker_capacity) {
		ps_call_fail(call, -EPROTO, "a named tensor's name is too long, or its worker does not exist");
		return;
	}
	memcpy(name, name_part->data, name_part->bytes);
	link = find_slot(shard, puts ? caller : other, puts ? other : caller, name);
	if (!link) {
		ps_call_fail(call, -ENOMEM, "the server has no memory for a named tensor");
		return;
	}
	if (puts) {
		call->references++;
		STAILQ_INSERT_TAIL(&(*link)->tensors, call, queued);
		ps_call_answer(call, NULL, NULL, NULL);
	} else {
		call->exchange->since_ns = 0;
		STAILQ_INSERT_TAIL(&(*link)->takers, call, queued);
		ps_shard_review_by(shard, shard->now_ns + FIRST_REVIEW_NS);
	}
	match(*link);
	remove_if_empty(shard->mailbox, link);
}

void ps_mailbox_review(struct ps_shard *shard)
{
	struct ps_mailbox *mailbox = shard->mailbox;

	for (size_t bucket = 0; mailbox && mailbox->slot_count && bucket < mailbox->bucket_count; bucket++) {
		for (struct slot **link = &mailbox->buckets[bucket]; *link;) {
			review_takers(shard, *link);
			if (!remove_if_empty(mailbox, link))
				link = &(*link)->next;
		}
	}
}

void ps_mailbox_destroy(struct ps_shard *shard)
{
	struct ps_mailbox *mailbox = shard->mailbox;
	struct ps_call *call;

	if (!mailbox)
		return;
	for (size_t bucket = 0; bucket < mailbox->bucket_count; bucket++) {
		for (struct slot *slot = mailbox->buckets[bucket], *next; slot; slot = next) {
			next = slot->next;
			while ((call = ps_call_queue_pop(&slot->tensors)))
				ps_call_release(call);
			while ((call = ps_call_queue_pop(&slot->takers)))
				ps_call_refuse(call, "the server is closing");
			free(slot);
		}
	}
	free(mailbox->buckets);
	free(mailbox);
}
