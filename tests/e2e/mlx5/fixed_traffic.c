/*
 * A fixed number of 4 KiB packets through the mlx5 driver, whose instructions callgrind counts. The receiver sums them.
 *
 * usage: fixed-traffic NAMESPACE-FILE INTERFACE NAMESPACE-FILE INTERFACE    (the sender's, then the receiver's)
 *
 * One thread drives both ends in turn, and waits for the devices in between, so that no counted pass finds nothing.
 */
#include "../../support/must.h"
#include "registers.h"
#include "store/reduce.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <tillite/cm.h>
#include <tillite/engine.h>
#include <unistd.h>

enum {
	PACKET_BYTES = 4096,
	BURST_BYTES = 32 * PACKET_BYTES,
	WRITES_PER_BURST = 2, /* Of 64 KiB, as the parameter server's are. */
	BURSTS = 32,
	SERVICE = 8400
};

#define TIMEOUT_NS UINT64_C(100000000000)

static struct end {
	struct til_engine *engine;
	struct til_lcore *lcore;
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_qp *qp;
	struct device_register *registers;
	bool is_connected;
	bool is_counted;
} sender, receiver;

static _Alignas(PACKET_BYTES) float values[BURST_BYTES / sizeof(float)], sums[BURST_BYTES / sizeof(float)];
static struct til_mr *sink;
static unsigned bursts_sent;

static void open_end(struct end *end, char **place, const char *device)
{
	struct til_settings *settings;
	int namespace = open(place[0], O_RDONLY);

	must(setns(namespace, CLONE_NEWNET) ? til_fail(-1, "cannot enter %s", place[0]) : close(namespace));
	must(til_settings_load(NULL, NULL, &settings));
	must(til_settings_set(settings, "interface", place[1]));
	must(til_engine_open(&(struct til_engine_options){sizeof(struct til_engine_options), settings, device},
	                     &end->engine));
	til_settings_free(settings);
	end->lcore = til_engine_lcore(end->engine, 0);
	end->registers = registers_map(device);
	must(til_pd_create(til_lcore_stack(end->lcore), &end->pd));
	must(til_cq_create(til_lcore_stack(end->lcore), 256, &end->cq));

	struct til_qp_options options = {.size = sizeof(options), .send_cq = end->cq, .recv_cq = end->cq};

	must(til_qp_create(end->pd, &options, &end->qp));
}

static void on_event(void *end, const struct til_cm_event *event)
{
	if (event->type != TIL_CM_ESTABLISHED)
		must(til_fail(-1, "%s", event->diagnosis));
	((struct end *)end)->is_connected = true;
}

static void on_request(void *end, const struct til_cm_event *event)
{
	til_cm_set_handler(event->id, on_event, end);
	must(til_cm_accept(event->id, receiver.qp, NULL));
}

static void add_payload(void *context, const struct til_payload *payload)
{
	ps_reduce((char *)context + payload->address, payload->data, payload->length / sizeof(float), TIL_PS_FLOAT32,
	          TIL_PS_REDUCE_SUM);
}

static unsigned pass(struct end *end, unsigned writes)
{
	struct til_wc completions[WRITES_PER_BURST];

	til_lcore_receive(end->lcore);
	for (unsigned i = 0, size = BURST_BYTES / WRITES_PER_BURST; i < writes; i++)
		must(til_qp_post_send(end->qp,
		                      &(struct til_send_wr){
		                              .sges = &(struct til_sge){(char *)values + i * size, size, TIL_LKEY_ANY},
		                              .sge_count = 1,
		                              .opcode = TIL_WR_RDMA_WRITE,
		                              .flags = TIL_SEND_SIGNALED,
		                              .remote_address = i * size,
		                              .rkey = sink->rkey,
		                      },
		                      1));
	til_lcore_transmit(end->lcore);
	return (unsigned)til_cq_poll(end->cq, completions, WRITES_PER_BURST);
}

unsigned counted_pass(struct end *end, unsigned writes);
__attribute__((noinline)) unsigned counted_pass(struct end *end, unsigned writes)
{
	unsigned completed = pass(end, writes);

	__asm__ volatile(""); /* Callgrind must see a return from here, and not a jump. */
	return completed;
}

static void await_device(const struct end *end)
{
	for (uint64_t goal = end->registers[REG_passes].value + 2; end->registers[REG_passes].value < goal;)
		usleep(50);
}

/* A pass of @p end. Its frames then reach the other's ring all at once, as they would at line rate. */
static unsigned take_turn(struct end *end, struct end *other, unsigned writes)
{
	other->registers[REG_hold_receives].value = 1;
	await_device(other);

	unsigned completed = (end->is_counted ? counted_pass : pass)(end, writes);

	await_device(end);
	other->registers[REG_hold_receives].value = 0;
	await_device(other);
	return completed;
}

static void send_bursts(void)
{
	unsigned completed = 0;

	for (unsigned burst = 0; completed < BURSTS * WRITES_PER_BURST; burst++) {
		completed += take_turn(&sender, &receiver, burst < BURSTS ? WRITES_PER_BURST : 0);
		if (completed < BURSTS * WRITES_PER_BURST)
			take_turn(&receiver, &sender, 0);
	}
	bursts_sent += BURSTS;
}

void measured(struct end *end, const char *name);
__attribute__((noinline)) void measured(struct end *end, const char *name)
{
	end->is_counted = true;
	send_bursts();
	end->is_counted = false;
	printf("%s %d\n", name, BURSTS * BURST_BYTES / PACKET_BYTES);
}

static void connect_ends(void)
{
	struct til_cm_options options = {.size = sizeof(options), .timeout_ns = TIMEOUT_NS};
	struct til_address address;
	struct til_cm_id *id;

	must(til_mr_register_sink(receiver.pd, sizeof(sums), add_payload, sums, &sink));
	must(til_cm_listen(til_lcore_stack(receiver.lcore), SERVICE, on_request, &receiver, &id));
	must(til_engine_reach(sender.engine, til_engine_card(receiver.engine), TIMEOUT_NS, &address));
	til_lcore_receive(sender.lcore);
	must(til_cm_connect(sender.qp, &address, SERVICE, &options, on_event, &sender, &id));
	while (!sender.is_connected || !receiver.is_connected) {
		take_turn(&sender, &receiver, 0);
		take_turn(&receiver, &sender, 0);
	}
}

int main(int argc, char **argv)
{
	must(argc == 5 ? 0 : til_fail(-1, "usage: fixed-traffic NAMESPACE-FILE INTERFACE NAMESPACE-FILE INTERFACE"));
	for (size_t i = 0; i < sizeof(values) / sizeof(*values); i++)
		values[i] = 1;
	open_end(&receiver, argv + 3, "mlx5_1");
	open_end(&sender, argv + 1, "mlx5_0");
	connect_ends();
	send_bursts();
	measured(&receiver, "in-and-summed");
	measured(&sender, "out-copied");
	must(til_engine_register_memory(sender.engine, values, sizeof(values)));
	send_bursts();
	measured(&sender, "out-zero-copy");
	for (size_t i = 0; i < sizeof(sums) / sizeof(*sums); i++)
		must(sums[i] == (float)bursts_sent ? 0 : til_fail(-1, "sum %zu is %g", i, sums[i]));
	til_engine_close(sender.engine);
	til_engine_close(receiver.engine);
	return 0;
}
