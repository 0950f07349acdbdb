/* peer.h over libibverbs and librdmacm. */
#include "peer.h"

#include <errno.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) REQUIRE((call) == 0, "%s: %s", #call, strerror(errno))

/* 17 ms in place of rdma_cm's two seconds. Soft-RoCE takes 7 retries to mean no limit. */
enum {
	ACK_TIMEOUT = 12,
	UNLIMITED = 7,
	MAX_REQUESTS = 256,
	RESOLVE_MS = 20000
};

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener, *id;
static struct ibv_comp_channel *completions;
static struct ibv_cq *cq;
static struct ibv_mr *mr;

/* Requests may come before the previous connection is over. */
static struct {
	struct rdma_cm_id *id;
	uint8_t data[REQUEST_DATA];
} requests[MAX_REQUESTS];
static unsigned request_count, requests_taken;

/* Returns the event's type, or -1 if it is not about the connection. */
static int next_event(int *status, uint8_t *private_data)
{
	struct rdma_cm_event *event;

	MUST(rdma_get_cm_event(channel, &event));

	int type = event->id == id ? (int)event->event : -1;
	const struct rdma_conn_param *terms = &event->param.conn;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		REQUIRE(request_count < MAX_REQUESTS && terms->private_data_len == REQUEST_DATA,
		        "an unexpected request");
		requests[request_count].id = event->id;
		memcpy(requests[request_count++].data, terms->private_data, REQUEST_DATA);
	} else if (private_data && terms->private_data) {
		memcpy(private_data, terms->private_data,
		       terms->private_data_len < ACCEPT_DATA ? terms->private_data_len : ACCEPT_DATA);
	}
	*status = event->status;
	MUST(rdma_ack_cm_event(event));
	return type;
}

/* Returns 0, or the reason for a rejection. */
static unsigned await_event(enum rdma_cm_event_type wanted, uint8_t *private_data)
{
	int type, status;

	while ((type = next_event(&status, private_data)) < 0)
		continue;
	if (type == RDMA_CM_EVENT_REJECTED && private_data)
		return (unsigned)status;
	REQUIRE(type == (int)wanted, "%s (%d) where %s was due", rdma_event_str(type), status, rdma_event_str(wanted));
	return 0;
}

void peer_open(void)
{
	channel = rdma_create_event_channel();
	REQUIRE(channel, "no RDMA device: %s", strerror(errno));
}

void peer_close(void)
{
	if (listener)
		MUST(rdma_destroy_id(listener));
	rdma_destroy_event_channel(channel);
}

static struct addrinfo *look_up(const char *address, uint16_t service)
{
	struct addrinfo *found;
	char port[8];

	snprintf(port, sizeof(port), "%u", service);
	MUST(getaddrinfo(address, port, &(struct addrinfo){.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV}, &found));
	return found;
}

void peer_listen(const char *address, uint16_t service)
{
	struct addrinfo *own = look_up(address, service);

	MUST(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	MUST(rdma_bind_addr(listener, own->ai_addr));
	MUST(rdma_listen(listener, 4));
	freeaddrinfo(own);
}

void peer_await_request(uint8_t private_data[REQUEST_DATA])
{
	for (int status; requests_taken == request_count;)
		next_event(&status, NULL);
	id = requests[requests_taken].id;
	memcpy(private_data, requests[requests_taken++].data, REQUEST_DATA);
}

void peer_aim(const char *address, uint16_t service)
{
	struct addrinfo *remote = look_up(address, service);

	MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(rdma_resolve_addr(id, NULL, remote->ai_addr, RESOLVE_MS));
	await_event(RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
	MUST(rdma_resolve_route(id, RESOLVE_MS));
	await_event(RDMA_CM_EVENT_ROUTE_RESOLVED, NULL);
	freeaddrinfo(remote);
}

uint32_t peer_prepare(uint8_t *memory, size_t size)
{
	uint8_t timeout = ACK_TIMEOUT;

	MUST(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof(timeout)));
	completions = ibv_create_comp_channel(id->verbs);
	cq = ibv_create_cq(id->verbs, SEND_DEPTH + RECEIVE_DEPTH, NULL, completions, 0);
	REQUIRE(completions && cq, "no completion queue: %s", strerror(errno));

	struct ibv_qp_init_attr queues = {
	        .send_cq = cq,
	        .recv_cq = cq,
	        .cap = {.max_send_wr = SEND_DEPTH, .max_recv_wr = RECEIVE_DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
	        .qp_type = IBV_QPT_RC,
	        .sq_sig_all = 1,
	};

	MUST(rdma_create_qp(id, NULL, &queues));
	mr = ibv_reg_mr(id->pd, memory, size,
	                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
	                        IBV_ACCESS_REMOTE_ATOMIC);
	REQUIRE(mr, "no region: %s", strerror(errno));
	return mr->rkey;
}

static struct rdma_conn_param translate(const struct terms *terms, uint8_t private_length)
{
	return (struct rdma_conn_param){
	        .private_data = terms->private_data,
	        .private_data_len = private_length,
	        .responder_resources = terms->read_depth,
	        .initiator_depth = terms->read_depth,
	        .retry_count = UNLIMITED,
	        .rnr_retry_count = terms->impatient ? 1 : UNLIMITED,
	};
}

unsigned peer_connect(const struct terms *terms, uint8_t private_data[ACCEPT_DATA])
{
	struct rdma_conn_param parameters = translate(terms, REQUEST_DATA);

	MUST(rdma_connect(id, &parameters));
	return await_event(RDMA_CM_EVENT_ESTABLISHED, private_data);
}

void peer_accept(const struct terms *terms)
{
	struct rdma_conn_param parameters = translate(terms, ACCEPT_DATA);

	MUST(rdma_accept(id, &parameters));
	await_event(RDMA_CM_EVENT_ESTABLISHED, NULL);
}

void peer_reject(const uint8_t private_data[REJECT_DATA])
{
	MUST(rdma_reject(id, private_data, REJECT_DATA));
}

uint32_t peer_path_mtu(void)
{
	struct ibv_qp_attr attributes;

	MUST(ibv_query_qp(id->qp, &attributes, IBV_QP_PATH_MTU, &(struct ibv_qp_init_attr){0}));
	return 128u << attributes.path_mtu;
}

void peer_post_send(const struct work *work)
{
	struct ibv_sge sge = {(uintptr_t)work->local, work->length, mr->lkey};
	struct ibv_send_wr *refused, wr = {
	                                     .wr_id = work->id,
	                                     .sg_list = &sge,
	                                     .num_sge = work->length ? 1 : 0,
	                                     .opcode = (enum ibv_wr_opcode)work->opcode,
	                                     .imm_data = work->immediate,
	                                     .wr.rdma = {work->remote, work->rkey},
	                             };

	if (work->opcode >= COMPARE_SWAP) {
		wr.wr.atomic.compare_add = work->compare_add;
		wr.wr.atomic.swap = work->swap;
		wr.wr.atomic.rkey = work->rkey;
	}
	MUST(errno = ibv_post_send(id->qp, &wr, &refused));
}

void peer_post_recv(uint64_t work_id, uint8_t *buffer, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)buffer, length, mr->lkey};
	struct ibv_recv_wr *refused, wr = {.wr_id = work_id, .sg_list = &sge, .num_sge = length ? 1 : 0};

	MUST(errno = ibv_post_recv(id->qp, &wr, &refused));
}

struct completion peer_await_completion(void)
{
	struct ibv_wc wc;
	struct ibv_cq *signalled;
	void *context;
	int count;

	for (bool armed = false; (count = ibv_poll_cq(cq, 1, &wc)) == 0; armed = !armed) {
		MUST(armed ? ibv_get_cq_event(completions, &signalled, &context) : ibv_req_notify_cq(cq, 0));
		ibv_ack_cq_events(cq, armed);
	}
	REQUIRE(count == 1, "the completion queue has failed");
	return (struct completion){wc.wr_id, (enum status)wc.status, wc.byte_len, wc.wc_flags & IBV_WC_WITH_IMM,
	                           wc.imm_data};
}

void peer_serve_for(unsigned milliseconds)
{
	usleep(milliseconds * 1000);
}

/* It fails if the peer was quicker, which is no fault. */
void peer_disconnect(void)
{
	rdma_disconnect(id);
}

void peer_await_disconnection(void)
{
	await_event(RDMA_CM_EVENT_DISCONNECTED, NULL);
	rdma_disconnect(id);
}

void peer_release(void)
{
	if (id && id->qp) {
		rdma_destroy_qp(id);
		MUST(ibv_dereg_mr(mr));
		MUST(ibv_destroy_cq(cq));
		MUST(ibv_destroy_comp_channel(completions));
	}
	if (id)
		MUST(rdma_destroy_id(id));
	id = NULL;
}

void peer_leak(void)
{
	id = NULL;
}
