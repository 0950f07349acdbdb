#include "transport/outbox.h"

#include <stdlib.h>

static uint32_t clamp_credits(uint32_t credits)
{
	return credits < PS_MIN_CREDITS ? PS_MIN_CREDITS : credits > PS_MAX_CREDITS ? PS_MAX_CREDITS : credits;
}

uint32_t ps_credit_share(uint32_t credits, uint32_t senders)
{
	return clamp_credits(credits / (senders ? senders : 1));
}

/* The last credit buys a whole message: a WRITE or a SEND. A bundle may follow it. */
static uint32_t most_spent(uint32_t credits)
{
	uint32_t write = ps_write_size(credits);

	return credits + (write > PS_SEND_MAX ? write : PS_SEND_MAX) / PS_CREDIT_BYTES;
}

/* An eighth of the ring is left for ACKs, and for the slots that a driver has yet to refill. */
uint32_t ps_ring_credits(uint32_t ring_depth, uint32_t workers, uint32_t path_mtu, bool urgent)
{
	uint32_t per_worker = (ring_depth - ring_depth / 8) / (workers ? workers : 1);
	uint32_t frames = urgent ? per_worker / 4 : per_worker - per_worker / 4, credits = PS_MAX_CREDITS;

	while (credits > PS_MIN_CREDITS && most_spent(credits) * (PS_CREDIT_BYTES / path_mtu) > frames)
		credits--;
	return credits;
}

/* The credits must cover two WRITEs, so that the link stays busy while one is being acknowledged. */
uint32_t ps_write_size(uint32_t credits)
{
	uint32_t bytes = PS_WRITE_MAX;

	while (2 * bytes > clamp_credits(credits) * PS_CREDIT_BYTES)
		bytes /= 2;
	return bytes;
}

int ps_outbox_init(struct ps_outbox *outbox, struct ps_channel *channel, uint32_t credits, uint8_t **spare_bundle)
{
	uint32_t capacity = PS_MIN_CREDITS;

	credits = clamp_credits(credits);
	/* A bundle uses its credit only when it is sent, which may exceed the limit by one. */
	while (capacity < credits + 1)
		capacity *= 2;
	*outbox = (struct ps_outbox){
	        .channel = channel,
	        .spare_bundle = spare_bundle,
	        .entries = calloc(capacity, sizeof(*outbox->entries)),
	        .mask = capacity - 1,
	        .credits = credits,
	        .write_max = ps_write_size(credits),
	};
	return outbox->entries ? 0 : til_fail(-ENOMEM, "out of memory for a connection");
}

void ps_outbox_free(struct ps_outbox *outbox)
{
	free(outbox->entries);
	free(outbox->bundle);
	*outbox = (struct ps_outbox){0};
}

void ps_outbox_cork(struct ps_outbox *outbox)
{
	if (!outbox->bundle && outbox->channel->bundle_max >= PS_INLINE_MAX) {
		outbox->bundle = *outbox->spare_bundle ? *outbox->spare_bundle : malloc(PS_BUNDLE_MAX);
		*outbox->spare_bundle = NULL;
	}
	outbox->corked = outbox->bundle;
}

int ps_outbox_send_bundle(struct ps_outbox *outbox)
{
	if (ps_outbox_post(outbox, outbox->bundle, outbox->bundled, NULL, 0, NULL))
		return -EAGAIN;
	outbox->bundled = 0;
	return 0;
}

void ps_outbox_acknowledge(struct ps_outbox *outbox, const void *cookie, void (*release)(void *owner))
{
	while (outbox->oldest != outbox->next) {
		struct ps_outbox_entry *entry = &outbox->entries[outbox->oldest++ & outbox->mask];

		assert(outbox->spent >= entry->credits);
		outbox->spent -= entry->credits;
		if (entry->owner)
			release(entry->owner);
		if (entry == cookie)
			break;
	}
}
