/* peer.h over tillite, whose port comes from the environment. */
#include "peer.h"

#include <string.h>
#include <tillite/cm.h>
#include <tillite/counters.h>
#include <tillite/engine.h>

#define MUST(call) REQUIRE((call) >= 0, "%s: %s", #call, til_last_error())
#define MS UINT64_C(1000000)

/* An emulated peer on a busy machine may not run for a long while. */
#define CONNECT_LIMIT_NS (60000 * MS)

static struct til_engine *engine;
static struct til_lcore *lcore;
static struct til_pd *pd;
static struct til_address remote;
static uint16_t remote_service;

/* A request may come before the previous connection is over. */
static struct til_cm_id *requester;
static uint8_t request_data[REQUEST_DATA];

static struct connection {
	struct til_cm_id *id;
	struct til_cq *cq;
	struct til_qp *qp;
	struct til_mr *mr;
	bool established;
	bool ended;
	unsigned reject_reason;
	uint8_t private_data[ACCEPT_DATA];
} now;

static void drive(void)
{
	static struct til_idle idle;
	unsigned work = til_lcore_receive(lcore) + til_lcore_transmit(lcore);

	til_lcore_idle(lcore, &idle, work, til_lcore_now(lcore) + 10 * MS);
}

static void on_event(void *context, const struct til_cm_event *event)
{
	(void)context;
	if (event->type == TIL_CM_CONNECT_REQUEST) {
		REQUIRE(!requester && event->private_length == REQUEST_DATA, "an unexpected request");
		requester = event->id;
		memcpy(request_data, event->private_data, REQUEST_DATA);
		return;
	}
	if (event->diagnosis)
		printf("note: %s\n", event->diagnosis);
	if (event->id != now.id)
		return;
	REQUIRE(event->type != TIL_CM_UNREACHABLE, "unreachable");
	if (event->private_length)
		memcpy(now.private_data, event->private_data, event->private_length);
	now.established |= event->type == TIL_CM_ESTABLISHED;
	now.ended = event->diagnosis != NULL;
	now.reject_reason = event->reject_reason;
}

void peer_open(void)
{
	MUST(til_engine_open(&(struct til_engine_options){.size = sizeof(struct til_engine_options), .name = "peer"},
	                     &engine));
	lcore = til_engine_lcore(engine, 0);
	MUST(til_pd_create(til_lcore_stack(lcore), &pd));
}

void peer_close(void)
{
	struct til_counters counters;

	peer_serve_for(20);
	til_stack_read_counters(til_lcore_stack(lcore), &counters);
	for (unsigned i = 0; til_counter_info(i); i++)
		if (counters.values[i])
			printf("counter %s %llu\n", til_counter_info(i)->name, (unsigned long long)counters.values[i]);
	til_engine_close(engine);
}

void peer_listen(const char *address, uint16_t service)
{
	(void)address;
	MUST(til_cm_listen(til_lcore_stack(lcore), service, on_event, NULL, &(struct til_cm_id *){NULL}));
}

void peer_await_request(uint8_t private_data[REQUEST_DATA])
{
	while (!requester)
		drive();
	now = (struct connection){.id = requester};
	requester = NULL;
	memcpy(private_data, request_data, REQUEST_DATA);
}

void peer_aim(const char *address, uint16_t service)
{
	MUST(til_engine_reach(engine, address, CONNECT_LIMIT_NS, &remote));
	remote_service = service;
	drive();
}

uint32_t peer_prepare(uint8_t *memory, size_t size)
{
	MUST(til_cq_create(til_lcore_stack(lcore), SEND_DEPTH + RECEIVE_DEPTH, &now.cq));

	struct til_qp_options queues = {
	        .size = sizeof(queues),
	        .send_cq = now.cq,
	        .recv_cq = now.cq,
	        .send_depth = SEND_DEPTH,
	        .recv_depth = RECEIVE_DEPTH,
	        .signal_all = true,
	};

	MUST(til_qp_create(pd, &queues, &now.qp));
	MUST(til_mr_register(pd, memory, size,
	                     TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ |
	                             TIL_ACCESS_REMOTE_ATOMIC,
	                     &now.mr));
	return now.mr->rkey;
}

static struct til_cm_options translate(const struct terms *terms, uint32_t private_length)
{
	return (struct til_cm_options){
	        .size = sizeof(struct til_cm_options),
	        .private_data = terms->private_data,
	        .private_length = private_length,
	        .path_mtu = terms->path_mtu,
	        .timeout_ns = CONNECT_LIMIT_NS,
	        .responder_resources = terms->read_depth,
	        .initiator_depth = terms->read_depth,
	        .rnr_transmissions = terms->impatient ? 2 : 0,
	};
}

unsigned peer_connect(const struct terms *terms, uint8_t private_data[ACCEPT_DATA])
{
	struct til_cm_options options = translate(terms, REQUEST_DATA);

	MUST(til_cm_connect(now.qp, &remote, remote_service, &options, on_event, NULL, &now.id));
	while (!now.established && !now.ended)
		drive();
	memcpy(private_data, now.private_data, ACCEPT_DATA);
	return now.reject_reason;
}

void peer_accept(const struct terms *terms)
{
	struct til_cm_options options = translate(terms, ACCEPT_DATA);

	MUST(til_cm_accept(now.id, now.qp, &options));
	while (!now.established && !now.ended)
		drive();
	REQUIRE(now.established, "the connection ended before it began");
}

void peer_reject(const uint8_t private_data[REJECT_DATA])
{
	MUST(til_cm_reject(now.id, private_data, REJECT_DATA));
}

uint32_t peer_path_mtu(void)
{
	return til_qp_path_mtu(now.qp);
}

void peer_post_send(const struct work *work)
{
	struct til_sge sge = {work->local, work->length, now.mr->lkey};
	struct til_send_wr wr = {
	        .wr_id = work->id,
	        .sges = &sge,
	        .sge_count = work->length ? 1 : 0,
	        .opcode = (enum til_wr_opcode)work->opcode,
	        .imm_data = work->immediate,
	        .remote_address = work->remote,
	        .rkey = work->rkey,
	        .atomic = {work->compare_add, work->swap},
	};

	MUST(til_qp_post_send(now.qp, &wr, 1));
}

void peer_post_recv(uint64_t id, uint8_t *buffer, uint32_t length)
{
	struct til_sge sge = {buffer, length, now.mr->lkey};

	MUST(til_qp_post_recv(now.qp, &(struct til_recv_wr){id, &sge, length ? 1 : 0}, 1));
}

struct completion peer_await_completion(void)
{
	struct til_wc wc;
	int count;

	while ((count = til_cq_poll(now.cq, &wc, 1)) == 0)
		drive();
	MUST(count);
	if (wc.status != TIL_WC_SUCCESS)
		printf("note: %s\n", til_qp_diagnosis(now.qp));
	return (struct completion){wc.wr_id, (enum status)wc.status, wc.byte_len, wc.flags & TIL_WC_WITH_IMM,
	                           wc.imm_data};
}

void peer_serve_for(unsigned milliseconds)
{
	for (uint64_t end_ns = til_clock_ns() + milliseconds * MS; til_clock_ns() < end_ns;)
		drive();
}

void peer_disconnect(void)
{
	MUST(til_cm_disconnect(now.id));
}

void peer_await_disconnection(void)
{
	while (!now.ended)
		drive();
}

void peer_release(void)
{
	til_cm_destroy(now.id);
	if (now.qp) {
		til_qp_destroy(now.qp);
		MUST(til_cq_destroy(now.cq));
		til_mr_deregister(now.mr);
	}
	now = (struct connection){0};
}

void peer_leak(void)
{
	now = (struct connection){0};
}
