/*
 * Flow control for one connection: its credits, and the messages that are not yet acknowledged.
 *
 * The receiver consumes a message before its stack acknowledges it, so the ACK itself returns the credits. Small
 * messages request an ACK only when they have used a quarter of the credits.
 *
 * While the outbox is corked, small messages are bundled into one packet, since packets cost more than messages.
 */
#ifndef PS_OUTBOX_H
#define PS_OUTBOX_H

#include "transport/channel.h"
#include <assert.h>
#include <errno.h>
#include <string.h>

/* A message costs a credit for each 4096 bytes or part: one packet, or several where the path MTU is smaller. */
#define PS_CREDIT_BYTES 4096u
#define PS_MIN_CREDITS 2u
#define PS_MAX_CREDITS 128u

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
	uint32_t spent_unsignalled; /* Credits spent, since the newest entry, on messages that requested no ACK. */
	uint32_t write_max;
	bool corked;
	uint32_t bundled;
	uint8_t *bundle; /* The buffer for a bundle, taken from *spare_bundle while corked. */
	/* One buffer that all the owner's outboxes share, so it stays in the cache. The owner frees it. */
	uint8_t **spare_bundle;
};

/* An even share of @credits for each of @senders. */
uint32_t ps_credit_share(uint32_t credits, uint32_t senders);
/*
 * The most credits that a connection may have, if all that @workers workers send on their two connections must fit a
 * receive ring of @ring_depth frames. Never fewer than PS_MIN_CREDITS, so enough workers overfill any ring.
 */
uint32_t ps_ring_credits(uint32_t ring_depth, uint32_t workers, uint32_t path_mtu, bool urgent);

/* The size of a WRITE on a connection with @credits. */
uint32_t ps_write_size(uint32_t credits);

int ps_outbox_init(struct ps_outbox *outbox, struct ps_channel *channel, uint32_t credits, uint8_t **spare_bundle);
void ps_outbox_free(struct ps_outbox *outbox);
/* Take back the credits of the messages up to @cookie, or of all if it is NULL. Calls @release for each lent one. */
void ps_outbox_acknowledge(struct ps_outbox *outbox, const void *cookie, void (*release)(void *owner));

/* Send the bundle, which is not empty. Fails with -EAGAIN. */
int ps_outbox_send_bundle(struct ps_outbox *outbox);
/* Does nothing if the channel takes no bundles. */
void ps_outbox_cork(struct ps_outbox *outbox);

static inline int ps_outbox_flush(struct ps_outbox *outbox)
{
	return outbox->bundled ? ps_outbox_send_bundle(outbox) : 0;
}

/* On -EAGAIN the caller must poll and uncork again. */
static inline int ps_outbox_uncork(struct ps_outbox *outbox)
{
	if (!outbox->bundle)
		return 0;
	outbox->corked = false;
	if (ps_outbox_flush(outbox))
		return -EAGAIN;
	if (!*outbox->spare_bundle) {
		*outbox->spare_bundle = outbox->bundle;
		outbox->bundle = NULL;
	}
	return 0;
}

static inline bool ps_outbox_has_credit(const struct ps_outbox *outbox)
{
	return outbox->spent < outbox->credits;
}

static inline void ps_outbox_record(struct ps_outbox *outbox, void *owner, uint32_t bytes)
{
	uint32_t credits = (bytes + PS_CREDIT_BYTES - 1) / PS_CREDIT_BYTES;

	assert(outbox->next - outbox->oldest <= outbox->mask);
	outbox->entries[outbox->next++ & outbox->mask] =
	        (struct ps_outbox_entry){owner, credits + outbox->spent_unsignalled};
	outbox->spent += credits;
	outbox->spent_unsignalled = 0;
}

static inline int ps_outbox_post(struct ps_outbox *outbox, const void *header, uint32_t header_bytes, const void *body,
                                 uint32_t body_bytes, void *owner)
{
	bool lent = body_bytes && header_bytes + body_bytes > PS_INLINE_MAX;
	bool unsignalled = !lent && (outbox->spent_unsignalled + 1) * 4 < outbox->credits;
	void *cookie = unsignalled ? NULL : &outbox->entries[outbox->next & outbox->mask];

	if (outbox->channel->ops->send(outbox->channel, header, header_bytes, body, body_bytes, cookie))
		return -EAGAIN;
	if (unsignalled) {
		outbox->spent++;
		outbox->spent_unsignalled++;
	} else {
		ps_outbox_record(outbox, lent ? owner : NULL, header_bytes + body_bytes);
	}
	return lent;
}

/*
 * Send a message; ps_outbox_has_credit() must be true. @whole means that the body ends in this message, so another may
 * be bundled after it. Returns 0 if the message was copied, 1 if @body is lent until @owner is released, or -EAGAIN.
 */
static inline int ps_outbox_send(struct ps_outbox *outbox, const void *header, uint32_t header_bytes, const void *body,
                                 uint32_t body_bytes, bool whole, void *owner)
{
	uint32_t bytes = header_bytes + body_bytes;

	if (!outbox->corked || !whole || bytes > PS_INLINE_MAX)
		return ps_outbox_flush(outbox) ? -EAGAIN
		                               : ps_outbox_post(outbox, header, header_bytes, body, body_bytes, owner);
	if (outbox->bundled + bytes > outbox->channel->bundle_max && ps_outbox_send_bundle(outbox))
		return -EAGAIN;
	memcpy(outbox->bundle + outbox->bundled, header, header_bytes);
	if (body_bytes)
		memcpy(outbox->bundle + outbox->bundled + header_bytes, body, body_bytes);
	outbox->bundled += bytes;
	return 0;
}

/* As ps_outbox_send(), for a WRITE of at most write_max bytes. Returns 1 or -EAGAIN. */
static inline int ps_outbox_write(struct ps_outbox *outbox, const void *data, uint32_t bytes, uint64_t address,
                                  uint32_t rkey, void *owner)
{
	assert(bytes <= outbox->write_max);
	if (ps_outbox_flush(outbox) || outbox->channel->ops->write(outbox->channel, data, bytes, address, rkey,
	                                                           &outbox->entries[outbox->next & outbox->mask]))
		return -EAGAIN;
	ps_outbox_record(outbox, owner, bytes);
	return 1;
}

#endif
