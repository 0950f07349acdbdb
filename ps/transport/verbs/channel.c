/* A connected queue pair: SENDs, WRITEs and their completions. */
#include "transport/verbs/state.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* Far longer than a device takes to flush a queue pair. */
#define DRAIN_NS 100000000

static void *retire_oldest(struct verbs_channel *channel)
{
	const struct verbs_posted *posted = &channel->posted[channel->oldest++ % VERBS_SEND_DEPTH];

	if (posted->bounce)
		verbs_pool_give(posted->pool, posted->bounce);
	return posted->cookie;
}

static bool is_blocked(const struct verbs_channel *channel)
{
	return channel->stage != VERBS_CONNECTED || channel->failure ||
	       channel->next - channel->oldest == VERBS_SEND_DEPTH;
}

static int fail_later(struct verbs_channel *channel, const char *why)
{
	channel->failure = why;
	channel->transport->events_pending = true;
	return -EAGAIN;
}

static int post(struct verbs_channel *channel, struct ibv_send_wr *wr, struct verbs_posted posted)
{
	/* A bounce buffer is shared, so it must come back even if this channel sends nothing more. */
	bool signalled = posted.cookie || posted.bounce || channel->unsignalled == VERBS_SEND_DEPTH / 4;
	struct ibv_send_wr *refused;

	wr->wr_id = channel->next;
	wr->send_flags |= signalled ? IBV_SEND_SIGNALED : 0;
	channel->unsignalled = signalled ? 0 : channel->unsignalled + 1;
	channel->posted[channel->next++ % VERBS_SEND_DEPTH] = posted;
	return ibv_post_send(channel->id->qp, wr, &refused) ? fail_later(channel, "the RDMA device refused a send") : 0;
}

static int channel_send(struct ps_channel *base, const void *header, uint32_t header_bytes, const void *body,
                        uint32_t body_bytes, void *cookie)
{
	struct verbs_channel *channel = (struct verbs_channel *)base;
	struct verbs_pool *pool = &channel->transport->pools[VERBS_FOR_SENDS];
	struct ibv_sge sges[] = {{(uintptr_t)header, header_bytes}, {(uintptr_t)body, body_bytes}};
	struct ibv_send_wr wr = {.sg_list = sges, .num_sge = body_bytes ? 2 : 1, .opcode = IBV_WR_SEND};
	uint32_t bytes = header_bytes + body_bytes;
	const struct verbs_region *region;
	uint8_t *bounce;

	if (is_blocked(channel))
		return -EAGAIN;
	if (bytes <= channel->max_inline) {
		wr.send_flags = IBV_SEND_INLINE;
		return post(channel, &wr, (struct verbs_posted){cookie});
	}
	if (!(bounce = verbs_pool_take(pool)))
		return -EAGAIN;
	sges[0] = (struct ibv_sge){(uintptr_t)memcpy(bounce, header, header_bytes), header_bytes, pool->mr->lkey};
	if (bytes > PS_INLINE_MAX && (region = verbs_region_of(channel->transport, body, body_bytes))) {
		sges[1].lkey = region->mr->lkey;
	} else if (body_bytes) {
		memcpy(bounce + header_bytes, body, body_bytes);
		sges[0].length = bytes;
		wr.num_sge = 1;
	}
	return post(channel, &wr, (struct verbs_posted){cookie, bounce, pool});
}

static int channel_write(struct ps_channel *base, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
                         void *cookie)
{
	struct verbs_channel *channel = (struct verbs_channel *)base;
	const struct verbs_region *region = verbs_region_of(channel->transport, data, bytes);
	struct verbs_pool *pool = &channel->transport->pools[VERBS_FOR_WRITES];
	struct ibv_sge sge = {(uintptr_t)data, bytes, region ? region->mr->lkey : pool->mr->lkey};
	struct ibv_send_wr wr = {
	        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {address, rkey}};
	void *bounce = NULL;

	if (!region && verbs_touches_device(channel->transport, data, bytes))
		return fail_later(channel, VERBS_PARTLY_DEVICE_ERROR);
	if (is_blocked(channel) || (!region && !(bounce = verbs_pool_take(pool))))
		return -EAGAIN;
	if (bounce)
		sge.addr = (uintptr_t)memcpy(bounce, data, bytes);
	return post(channel, &wr, (struct verbs_posted){cookie, bounce, pool});
}

static void channel_stop(struct ps_channel *base)
{
	struct verbs_channel *channel = (struct verbs_channel *)base;

	if (channel->stage == VERBS_STOPPED)
		return;
	if (channel->stage == VERBS_CONNECTING)
		channel->transport->connecting--;
	/* Once in error, the queue pair touches no memory. */
	if (channel->id && channel->id->qp)
		ibv_modify_qp(channel->id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
	if (channel->stage == VERBS_CONNECTED)
		rdma_disconnect(channel->id);
	channel->stage = VERBS_STOPPED;
	while (channel->oldest != channel->next)
		retire_oldest(channel);
}

void verbs_channel_close(struct verbs_channel *channel, const char *format, ...)
{
	char why[TIL_ERROR_MAX];
	va_list arguments;

	if (channel->stage == VERBS_STOPPED)
		return;
	va_start(arguments, format);
	vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	channel_stop(&channel->base);
	channel->how.events->closed(channel->how.context, why);
}

void verbs_channel_free(struct verbs_channel *channel)
{
	if (channel->id && channel->id->qp) {
		LIST_REMOVE(channel, bucket);
		rdma_destroy_qp(channel->id);
	}
	if (channel->id)
		rdma_destroy_id(channel->id);
	LIST_REMOVE(channel, link);
	channel->transport->channel_count--;
	free(channel);
}

/*
 * Destroying a queue pair discards its unpolled completions, and the shared receive queue would lose their buffers. So
 * it stays in the error state for DRAIN_NS, and a poll that finds no completion then frees it. Waiting for
 * IBV_EVENT_QP_LAST_WQE_REACHED instead would take events from a device context that the whole process shares.
 */
static void channel_destroy(struct ps_channel *base)
{
	struct verbs_channel *channel = (struct verbs_channel *)base;

	channel_stop(base);
	if (!channel->id || !channel->id->qp)
		verbs_channel_free(channel);
	else
		channel->free_ns = til_clock_ns() + DRAIN_NS;
}

const struct ps_channel_ops verbs_channel_ops = {
        channel_send, channel_write, verbs_open_window, verbs_close_window, channel_stop, channel_destroy,
};

static const char *explain(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_RETRY_EXC_ERR:
		return "it acknowledged nothing for the whole peer-timeout. It has died or stalled, or the path drops "
		       "large frames; try `tillite doctor --peer`";
	case IBV_WC_WR_FLUSH_ERR:
		return "the RDMA device ended the connection, as it does when the peer disconnects or WRITEs to a bad "
		       "address";
	case IBV_WC_LOC_PROT_ERR:
		return "the RDMA device could not read a buffer; one was freed or unregistered while in use";
	default:
		return "the RDMA device reports a failure";
	}
}

static void deliver(struct verbs_channel *channel, const struct ibv_wc *completion)
{
	uint32_t number = (uint32_t)completion->wr_id;
	void *cookie = NULL;

	if (completion->status != IBV_WC_SUCCESS) {
		verbs_channel_close(channel, "%s (%s)", explain(completion->status),
		                    ibv_wc_status_str(completion->status));
	} else if (completion->wr_id & VERBS_RECEIVE_TAG) {
		struct til_payload payload = {verbs_receive_buffer(channel->transport, number), completion->byte_len,
		                              TIL_PAYLOAD_FIRST | TIL_PAYLOAD_LAST};

		channel->how.events->received(channel->how.context, &payload);
	} else {
		while (number - channel->oldest < channel->next - channel->oldest)
			cookie = retire_oldest(channel);
		if (cookie)
			channel->how.events->sent(channel->how.context, cookie);
	}
}

void verbs_complete(struct verbs_transport *transport, const struct ibv_wc *completion)
{
	struct verbs_channel *channel = LIST_FIRST(&transport->by_queue_pair[completion->qp_num % VERBS_BUCKETS]);

	while (channel && channel->id->qp->qp_num != completion->qp_num)
		channel = LIST_NEXT(channel, bucket);
	if (channel && channel->stage != VERBS_STOPPED)
		deliver(channel, completion);
	if (completion->wr_id & VERBS_RECEIVE_TAG && verbs_post_receive(transport, (uint32_t)completion->wr_id) &&
	    channel)
		verbs_channel_close(channel, "%s", til_last_error());
}
