/* Making and watching connections with librdmacm. */
#include "transport/verbs/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/address.h>

#define RESOLVE_MS 10000
/* 0.64 ms, where rdma_cm would have a server wait 655 ms whenever every receive buffer is in use. */
#define RNR_TIMER 12
#define MAX_RETRIES 7
#define REJECTED_NO_LISTENER 8

static struct sockaddr *socket_address(const struct til_address *peer, uint16_t service, struct sockaddr_storage *out)
{
	struct sockaddr_in *v4 = (struct sockaddr_in *)out;
	struct sockaddr_in6 *v6 = (struct sockaddr_in6 *)out;

	if (til_address_is_ipv4(peer)) {
		*v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(service)};
		memcpy(&v4->sin_addr, peer->ip + 12, sizeof(v4->sin_addr));
	} else {
		*v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(service)};
		memcpy(&v6->sin6_addr, peer->ip, sizeof(v6->sin6_addr));
	}
	return (struct sockaddr *)out;
}

static int unreachable(int error)
{
	return til_fail(-EHOSTUNREACH,
	                "no RDMA device of this host reaches it (%s). `rdma link` must show an active "
	                "RoCE port on the interface that routes there, and the server must not be on the "
	                "local profile",
	                strerror(error));
}

static int resolve_address(struct verbs_channel *channel)
{
	struct verbs_transport *transport = channel->transport;
	struct sockaddr *source = transport->source.ss_family ? (struct sockaddr *)&transport->source : NULL;
	struct sockaddr_storage peer;

	if (rdma_create_id(transport->cm_events, &channel->id, channel, RDMA_PS_TCP))
		return til_fail(-errno, "cannot make an RDMA connection: %s", strerror(errno));
	if (rdma_set_option(channel->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &transport->traffic_class, 1) ||
	    rdma_set_option(channel->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &transport->ack_timeout, 1))
		til_log(TIL_LOG_WARNING, "rdma_cm keeps its own traffic class or slow timeout: %s", strerror(errno));
	if (rdma_resolve_addr(channel->id, source, socket_address(&channel->how.peer, channel->how.service, &peer),
	                      RESOLVE_MS))
		return unreachable(errno);
	return 0;
}

int verbs_connect(struct ps_transport *base, const struct ps_connect *how, struct ps_channel **connected)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;
	struct verbs_channel *channel;
	int status;

	if (how->peer.udp_port != TIL_ROCE_UDP_PORT)
		return til_fail(-EINVAL,
		                "it listens on UDP port %u, and an RDMA NIC sends only to %u. Give each server an "
		                "address of its own, and TILLITE_UDP_PORT=%u",
		                how->peer.udp_port, TIL_ROCE_UDP_PORT, TIL_ROCE_UDP_PORT);
	if (how->request_bytes > sizeof(channel->request_data))
		return til_fail(-EINVAL, "%u bytes of private data are too many", how->request_bytes);
	if (!(channel = calloc(1, sizeof(*channel))))
		return til_fail(-ENOMEM, "out of memory for a connection");
	channel->base.ops = &verbs_channel_ops;
	channel->transport = transport;
	channel->how = *how;
	channel->how.request_data = memcpy(channel->request_data, how->request_data, how->request_bytes);
	channel->deadline_ns = how->timeout_ns ? ps_after(til_clock_ns(), how->timeout_ns) : TIL_NEVER;
	LIST_INSERT_HEAD(&transport->channels, channel, link);
	transport->channel_count++;
	transport->connecting++;
	status = resolve_address(channel);
	if (status)
		verbs_channel_ops.destroy(&channel->base);
	else
		*connected = &channel->base;
	return status;
}

static int create_queue_pair(struct verbs_channel *channel)
{
	struct verbs_transport *transport = channel->transport;

	/* No call says how much a device can inline. */
	for (channel->max_inline = PS_INLINE_MAX;; channel->max_inline /= 2) {
		struct ibv_qp_init_attr attributes = {
		        .send_cq = transport->cq,
		        .recv_cq = transport->cq,
		        .srq = transport->srq,
		        .cap = {.max_send_wr = VERBS_SEND_DEPTH,
		                .max_send_sge = 2,
		                .max_inline_data = channel->max_inline},
		        .qp_type = IBV_QPT_RC,
		};

		if (!rdma_create_qp(channel->id, transport->pd, &attributes))
			break;
		if (!channel->max_inline)
			return til_fail(-errno, "cannot make a queue pair: %s", strerror(errno));
	}
	LIST_INSERT_HEAD(&transport->by_queue_pair[channel->id->qp->qp_num % VERBS_BUCKETS], channel, bucket);
	return 0;
}

static int request_connection(struct verbs_channel *channel)
{
	struct rdma_conn_param parameters = {
	        .private_data = channel->how.request_data,
	        .private_data_len = (uint8_t)channel->how.request_bytes,
	        .responder_resources = 1, /* Without any, rdma_cm gives the peer no right to WRITE either. */
	        .retry_count = MAX_RETRIES,
	        .rnr_retry_count = MAX_RETRIES,
	};
	int status = verbs_device_use(channel->transport, channel->id->verbs);

	if (!status)
		status = create_queue_pair(channel);
	if (!status && rdma_connect(channel->id, &parameters))
		status = til_fail(-errno, "cannot ask for a connection: %s", strerror(errno));
	return status;
}

static void establish(struct verbs_channel *channel, const struct rdma_conn_param *accepted)
{
	struct ibv_qp_attr attributes = {
	        .qp_state = IBV_QPS_RTS,
	        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
	        .min_rnr_timer = RNR_TIMER,
	};
	int error =
	        ibv_modify_qp(channel->id->qp, &attributes, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER);

	channel->stage = VERBS_CONNECTED;
	channel->transport->connecting--;
	if (error)
		verbs_channel_close(channel, "cannot set the queue pair's RNR timer: %s", strerror(error));
	else
		channel->how.events->connected(channel->how.context, accepted->private_data,
		                               accepted->private_data_len);
}

static int rejected(const struct rdma_cm_event *event)
{
	const char *text = event->param.conn.private_data;

	if (text && event->param.conn.private_data_len && text[0])
		return til_fail(-ECONNREFUSED, "it refused the connection: %.*s", event->param.conn.private_data_len,
		                text);
	return til_fail(
	        -ECONNREFUSED, "it refused the connection, with the connection manager's reason %d%s", event->status,
	        event->status == REJECTED_NO_LISTENER ? ": nothing listens there. Is RoCE still on in its NIC?" : "");
}

static int handle(struct verbs_channel *channel, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return rdma_resolve_route(channel->id, RESOLVE_MS) ? unreachable(errno) : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return request_connection(channel);
	case RDMA_CM_EVENT_ESTABLISHED:
		establish(channel, &event->param.conn);
		return 0;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return unreachable(abs(event->status));
	case RDMA_CM_EVENT_REJECTED:
		return rejected(event);
	case RDMA_CM_EVENT_DISCONNECTED:
		return til_fail(-ECONNRESET, "it closed the connection");
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return til_fail(-ENODEV, "this host's RDMA device was removed");
	case RDMA_CM_EVENT_UNREACHABLE:
	case RDMA_CM_EVENT_CONNECT_ERROR:
		return til_fail(-EHOSTUNREACH, "the connection manager gave up (%s); try `tillite doctor --peer`",
		                strerror(abs(event->status)));
	default:
		return 0;
	}
}

static void free_destroyed_channels(struct verbs_transport *transport, uint64_t now_ns)
{
	for (struct verbs_channel *channel = LIST_FIRST(&transport->channels), *next; channel; channel = next) {
		next = LIST_NEXT(channel, link);
		if (channel->free_ns && now_ns >= channel->free_ns)
			verbs_channel_free(channel);
	}
}

unsigned verbs_handle_events(struct verbs_transport *transport)
{
	uint64_t now_ns = til_clock_ns();
	struct verbs_channel *channel;
	struct rdma_cm_event *event;
	unsigned count = 0;

	for (; !rdma_get_cm_event(transport->cm_events, &event); count++) {
		channel = event->id->context;
		if (channel->stage != VERBS_STOPPED && handle(channel, event))
			verbs_channel_close(channel, "%s", til_last_error());
		rdma_ack_cm_event(event);
	}
	free_destroyed_channels(transport, now_ns);
	LIST_FOREACH (channel, &transport->channels, link) {
		bool is_late = channel->stage == VERBS_CONNECTING && now_ns >= channel->deadline_ns;

		if (is_late)
			verbs_channel_close(channel, "it did not answer in %.3g s. Is UDP port %u open on the way?",
			                    channel->how.timeout_ns / 1e9, TIL_ROCE_UDP_PORT);
		else if (channel->stage == VERBS_CONNECTED && channel->failure)
			verbs_channel_close(channel, "%s", channel->failure);
		else
			continue;
		count++;
	}
	return count;
}
