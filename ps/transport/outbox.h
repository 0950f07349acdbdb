/*
 * One connection's credits, and what it has sent that is not yet acknowledged.
 *
 * Sinks consume a message before the stack acknowledges it, so the acknowledgement itself returns the credits.
 * Small messages ask for none until a quarter of the credits has gone that way.
 */
#ifndef PS_OUTBOX_H
#define PS_OUTBOX_H

#include "transport/channel.h"
#include <errno.h>

/* A credit stands for a slot of the receiver's ring. */
#define PS_CREDIT_BYTES 4096u
#define PS_MIN_CREDITS 4u
#define PS_MAX_CREDITS 128u
/* What one lcore's receive ring is taken to hold, on a port that its workers share. */
#define PS_SHARED_RING_SLOTS 2048u

struct ps_outbox_entry {
	void *owner;
	uint32_t credits;
};

struct ps_outbox {
	struct ps_channel *channel;
	struct ps_outbox_entry *entries;
	uint32_t mask;
	uint32_t oldest;
	uint32_t next;
	uint32_t credits;
	uint32_t spent;
	uint32_t spent_silently; /* Since the newest entry. */
	uint32_t write_max;
};

/* An even share of a receive ring of @ring_slots for each of @senders. */
uint32_t ps_credit_share(uint32_t ring_slots, uint32_t senders);

/* The size of a WRITE on a connection with @credits. */
uint32_t ps_write_size(uint32_t credits);

int ps_outbox_init(struct ps_outbox *outbox, struct ps_channel *channel, uint32_t credits);
void ps_outbox_free(struct ps_outbox *outbox);
/* Return the credits up to @cookie, or all of them for NULL, and tell @release of each owner. */
void ps_outbox_settle(struct ps_outbox *outbox, const void *cookie, void (*release)(void *owner));

static inline bool ps_outbox_has_credit(const struct ps_outbox *outbox)
{
	return outbox->spent < outbox->credits;
}

static inline void ps_outbox_record(struct ps_outbox *outbox, void *owner, uint32_t bytes)
{
	uint32_t credits = (bytes + PS_CREDIT_BYTES - 1) / PS_CREDIT_BYTES;

	outbox->entries[outbox->next++ & outbox->mask] =
	        (struct ps_outbox_entry){owner, credits + outbox->spent_silently};
	outbox->spent += credits;
	outbox->spent_silently = 0;
}

/* The caller has credit. Returns 0 if the message was copied, 1 if @owner will be released later, or -EAGAIN. */
static inline int ps_outbox_send(struct ps_outbox *outbox, const void *head, uint32_t head_bytes, const void *body,
                                 uint32_t body_bytes, void *owner)
{
	bool lent = head_bytes + body_bytes > PS_INLINE_MAX;
	bool silent = !lent && (outbox->spent_silently + 1) * 4 < outbox->credits;
	void *cookie = silent ? NULL : &outbox->entries[outbox->next & outbox->mask];

	if (outbox->channel->ops->send(outbox->channel, head, head_bytes, body, body_bytes, cookie))
		return -EAGAIN;
	if (silent) {
		outbox->spent++;
		outbox->spent_silently++;
	} else {
		ps_outbox_record(outbox, lent ? owner : NULL, head_bytes + body_bytes);
	}
	return lent;
}

/* The same, for at most write_max bytes: 1 or -EAGAIN. */
static inline int ps_outbox_write(struct ps_outbox *outbox, const void *data, uint32_t bytes, uint64_t address,
                                  uint32_t rkey, void *owner)
{
	void *cookie = &outbox->entries[outbox->next & outbox->mask];

	if (outbox->channel->ops->write(outbox->channel, data, bytes, address, rkey, cookie))
		return -EAGAIN;
	ps_outbox_record(outbox, owner, bytes);
	return 1;
}

#endif
