#include "transport/stack/stack_transport.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/cm.h>
#include <tillite/ps.h>

#define SINK_LENGTH (UINT64_C(1) << 62)

struct stack_transport {
	struct ps_transport base;
	struct til_stack *stack;
	struct til_cq *cq;
	uint32_t send_depth;
	struct til_cm_id *listener;
	struct ps_acceptor acceptor;
};

struct stack_channel {
	struct ps_channel base;
	struct til_qp *qp;
	const struct ps_channel_events *events;
	til_sink_fn *written;
	void *context;
	bool stopped;
	struct til_pd *pd; /* One for each channel, so that a peer cannot reach another connection's regions. */
	struct til_mr *sink;
	struct til_cm_id *id;
	/*
	 * A work request is inline as a whole or not at all, so the header of a SEND whose body is not copied must stay
	 * valid until the ACK. This ring holds those headers. It has one more slot than the send queue.
	 */
	uint32_t next_header;
	uint32_t header_count;
	uint8_t headers[][PS_HEADER_MAX];
};

static void channel_stop(struct ps_channel *base)
{
	struct stack_channel *channel = (struct stack_channel *)base;

	if (channel->stopped)
		return;
	channel->stopped = true;
	if (til_qp_state(channel->qp) != TIL_QP_ERROR)
		til_qp_abort(channel->qp, "the parameter server closed the connection");
}

static void channel_close(struct stack_channel *channel, const char *why)
{
	if (channel->stopped)
		return;
	channel_stop(&channel->base);
	channel->events->closed(channel->context, why);
}

static int post(struct stack_channel *channel, const struct til_send_wr *wr)
{
	return til_qp_post_send(channel->qp, wr, 1) == 1 ? 0 : -EAGAIN;
}

static int channel_send(struct ps_channel *base, const void *header, uint32_t header_bytes, const void *body,
                        uint32_t body_bytes, void *cookie)
{
	struct stack_channel *channel = (struct stack_channel *)base;
	struct til_sge sges[] = {{(void *)header, header_bytes, TIL_LKEY_ANY},
	                         {(void *)body, body_bytes, TIL_LKEY_ANY}};
	struct til_send_wr wr = {
	        .wr_id = (uintptr_t)cookie,
	        .sges = sges,
	        .sge_count = body_bytes ? 2 : 1,
	        .opcode = TIL_WR_SEND,
	        .flags = cookie ? TIL_SEND_SIGNALED : 0,
	};

	if (!body_bytes || header_bytes + body_bytes <= PS_INLINE_MAX) {
		wr.flags |= TIL_SEND_INLINE;
		return post(channel, &wr);
	}
	sges[0].address = memcpy(channel->headers[channel->next_header], header, header_bytes);
	if (post(channel, &wr))
		return -EAGAIN;
	channel->next_header = channel->next_header + 1 == channel->header_count ? 0 : channel->next_header + 1;
	return 0;
}

static int channel_write(struct ps_channel *base, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
                         void *cookie)
{
	struct til_sge sge = {(void *)data, bytes, TIL_LKEY_ANY};
	struct til_send_wr wr = {
	        .wr_id = (uintptr_t)cookie,
	        .sges = &sge,
	        .sge_count = 1,
	        .opcode = TIL_WR_RDMA_WRITE,
	        .flags = TIL_SEND_SIGNALED,
	        .remote_address = address,
	        .rkey = rkey,
	};

	return post((struct stack_channel *)base, &wr);
}

static int channel_open_window(struct ps_channel *base, void *data, uint64_t bytes, struct ps_window *window)
{
	struct stack_channel *channel = (struct stack_channel *)base;
	struct til_mr *mr;
	int status = til_mr_register(channel->pd, data, bytes, TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE, &mr);

	if (!status)
		*window = (struct ps_window){(uintptr_t)data, mr->rkey, mr};
	return status;
}

static void channel_close_window(struct ps_channel *base, struct ps_window *window, bool filled)
{
	(void)base;
	(void)filled;
	til_mr_deregister(window->handle);
}

static void channel_destroy(struct ps_channel *base)
{
	struct stack_channel *channel = (struct stack_channel *)base;

	if (channel->id)
		til_cm_destroy(channel->id);
	if (channel->qp)
		til_qp_destroy(channel->qp);
	if (channel->sink)
		til_mr_deregister(channel->sink);
	if (channel->pd)
		til_pd_destroy(channel->pd);
	free(channel);
}

static const struct ps_channel_ops channel_ops = {
        channel_send, channel_write, channel_open_window, channel_close_window, channel_stop, channel_destroy,
};

static void on_send(void *context, const struct til_payload *payload)
{
	struct stack_channel *channel = context;

	if (!channel->stopped)
		channel->events->received(channel->context, payload);
}

static void on_write(void *context, const struct til_payload *payload)
{
	struct stack_channel *channel = context;

	if (!channel->stopped)
		channel->written(channel->context, payload);
}

static void on_connection_event(void *context, const struct til_cm_event *event)
{
	struct stack_channel *channel = context;
	const char *text = event->private_data;
	char why[TIL_ERROR_MAX];

	if (event->type == TIL_CM_ESTABLISHED) {
		uint32_t mtu = til_qp_path_mtu(channel->qp);

		channel->base.bundle_max = mtu < PS_BUNDLE_MAX ? mtu : PS_BUNDLE_MAX;
		if (!channel->stopped && !channel->sink)
			channel->events->connected(channel->context, event->private_data, event->private_length);
	} else if (event->type == TIL_CM_REJECTED && event->private_length && text[0]) {
		snprintf(why, sizeof(why), "it refused the connection: %.*s", (int)event->private_length, text);
		channel_close(channel, why);
	} else {
		channel_close(channel, event->diagnosis ? event->diagnosis : "the connection ended");
	}
}

static int channel_create(struct stack_transport *transport, bool urgent, struct stack_channel **created)
{
	uint32_t headers = transport->send_depth + 1;
	struct stack_channel *channel = malloc(sizeof(*channel) + (size_t)headers * PS_HEADER_MAX);
	struct til_qp_options options = {
	        .size = sizeof(options),
	        .send_cq = transport->cq,
	        .recv_sink = on_send,
	        .context = channel,
	        .send_depth = transport->send_depth,
	        .max_sge = 2,
	        .max_inline = PS_BUNDLE_MAX,
	        .urgent = urgent,
	        .may_split_writes = true,
	};
	int status;

	if (!channel)
		return til_fail(-ENOMEM, "out of memory for a connection");
	*channel = (struct stack_channel){.base.ops = &channel_ops, .header_count = headers};
	status = til_pd_create(transport->stack, &channel->pd);
	if (!status)
		status = til_qp_create(channel->pd, &options, &channel->qp);
	if (status)
		channel_destroy(&channel->base);
	else
		*created = channel;
	return status;
}

static int transport_connect(struct ps_transport *base, const struct ps_connect *how, struct ps_channel **connected)
{
	struct til_cm_options options = {
	        .size = sizeof(options),
	        .private_data = how->request_data,
	        .private_length = how->request_bytes,
	        .peer_lcore = how->peer_lcore,
	        .timeout_ns = how->timeout_ns,
	};
	struct stack_channel *channel = NULL;
	int status = channel_create((struct stack_transport *)base, how->urgent, &channel);

	if (!channel)
		return status;
	channel->events = how->events;
	channel->context = how->context;
	status = til_cm_connect(channel->qp, &how->peer, how->service, &options, on_connection_event, channel,
	                        &channel->id);
	if (status)
		channel_destroy(&channel->base);
	else
		*connected = &channel->base;
	return status;
}

static int accept_channel(struct stack_transport *transport, const struct til_cm_event *event)
{
	const struct ps_acceptor *acceptor = &transport->acceptor;
	struct ps_accepted accepted = {0};
	struct til_cm_options options = {
	        .size = sizeof(options),
	        .private_data = accepted.accept_data,
	        .private_length = sizeof(accepted.accept_data),
	};
	struct stack_channel *channel = NULL;
	int status = acceptor->validate(acceptor->context, event->private_data, event->private_length);

	if (status >= 0)
		status = channel_create(transport, status, &channel);
	if (!channel)
		return status;
	channel->base.path_mtu = til_cm_path_mtu(event->id);
	status = til_mr_register_sink(channel->pd, SINK_LENGTH, on_write, channel, &channel->sink);
	if (!status)
		status = acceptor->accept(acceptor->context, event->private_data, &channel->base, channel->sink->rkey,
		                          &accepted);
	if (status) {
		channel_destroy(&channel->base);
		return status;
	}
	channel->events = accepted.events;
	channel->written = accepted.written;
	channel->context = accepted.context;
	channel->id = event->id;
	til_cm_set_handler(event->id, on_connection_event, channel);
	if (til_cm_accept(event->id, channel->qp, &options))
		channel_close(channel, til_last_error());
	return 0;
}

static void on_listener_event(void *context, const struct til_cm_event *event)
{
	if (event->type != TIL_CM_CONNECT_REQUEST || !accept_channel(context, event))
		return;
	til_cm_reject(event->id, til_last_error(), (uint32_t)strnlen(til_last_error(), TIL_CM_REJECT_DATA_MAX));
	til_cm_destroy(event->id);
}

int ps_stack_transport_listen(struct ps_transport *base, uint16_t service, const struct ps_acceptor *acceptor)
{
	struct stack_transport *transport = (struct stack_transport *)base;

	transport->acceptor = *acceptor;
	return til_cm_listen(transport->stack, service, on_listener_event, transport, &transport->listener);
}

static unsigned transport_poll(struct ps_transport *base)
{
	enum {
		BURST = 32
	};
	struct stack_transport *transport = (struct stack_transport *)base;
	struct til_wc completions[BURST];
	unsigned total = 0;
	int count;

	do {
		count = til_cq_poll(transport->cq, completions, BURST);
		for (int i = 0; i < count; i++, total++) {
			struct stack_channel *channel = completions[i].qp_context;

			if (completions[i].status != TIL_WC_SUCCESS)
				channel_close(channel, til_qp_diagnosis(channel->qp));
			else if (!channel->stopped)
				channel->events->sent(channel->context, (void *)(uintptr_t)completions[i].wr_id);
		}
	} while (count == BURST);
	return total;
}

static int transport_register(struct ps_transport *base, void *address, size_t bytes, unsigned flags, int dmabuf_fd)
{
	(void)base;
	(void)address;
	(void)bytes;
	(void)dmabuf_fd;
	if (flags & TIL_PS_DEVICE_MEMORY)
		return til_fail(-ENOTSUP, "the dpdk transport reads every byte that it sends, so it cannot move device "
		                          "memory; set TILLITE_TRANSPORT=verbs, or copy the buffer to the host");
	return 0;
}

static int transport_unregister(struct ps_transport *base, void *address)
{
	(void)base;
	(void)address;
	return 0;
}

static void transport_destroy(struct ps_transport *base)
{
	struct stack_transport *transport = (struct stack_transport *)base;

	if (transport->listener)
		til_cm_destroy(transport->listener);
	til_cq_destroy(transport->cq);
	free(transport);
}

int ps_stack_transport_create(struct til_stack *stack, uint32_t channels, uint32_t credits,
                              struct ps_transport **created)
{
	static const struct ps_transport_ops ops = {
	        transport_connect, transport_poll, transport_register, transport_unregister, transport_destroy,
	};
	struct stack_transport *transport = malloc(sizeof(*transport));
	int status;

	if (!transport)
		return til_fail(-ENOMEM, "out of memory for a transport");
	*transport = (struct stack_transport){.base.ops = &ops, .stack = stack, .send_depth = credits};
	/* Room for every request of every channel, and of those that they replace, to be flushed at once. */
	status = til_cq_create(stack, 2 * channels * credits, &transport->cq);
	if (status)
		free(transport);
	else
		*created = &transport->base;
	return status;
}
