/*
 * Random requests in both directions over a faulty network, against a model that simply executes them in order.
 * SIM_RUNS=1000000 makes it the long campaign.
 */
#include "pair.h"
#include <stdlib.h>
#include <tillite/crc.h>

enum {
	MOST_REQUESTS = 24,
	LONGEST = 3072,
	TARGET_SIZE = 2 * LONGEST,
	ATOMIC_WORDS = 2,
};

/* An end's memory. Atomics work on the target's first words. */
struct layout {
	uint8_t target[TARGET_SIZE];
	uint8_t local[MOST_REQUESTS][LONGEST];
	uint8_t receives[MOST_REQUESTS][LONGEST];
};

struct planned {
	struct til_send_wr wr;
	struct til_sge sges[3];
	uint32_t length;
};

/* One direction: what @from asks of @to. */
struct flow {
	struct end *from, *to;
	struct layout *expected_from, *expected_to;
	struct flow *reverse;
	struct planned plan[MOST_REQUESTS];
	unsigned count, posted, completed;
	unsigned arrivals[MOST_REQUESTS], arrival_count, receives_posted, arrived; /* Requests that take a receive. */
	bool to_sink, read_is_open;
	struct til_mr *sink_region;
	uint32_t expected_sunk, sunk; /* Checksums of what sinks get, in order. */
	uint64_t next_post_ns, next_receive_ns, pause_ns;
};

static uint32_t below(const struct flow *flow, uint64_t limit)
{
	return (uint32_t)(sim_random(flow->from->sim) % limit);
}

static uint32_t digest(uint32_t state, uint64_t address, const void *data, uint32_t length, bool first)
{
	return til_crc32(first ? til_crc32(state, &address, sizeof(address)) : state, data, length);
}

static void on_payload(void *context, const struct til_payload *payload)
{
	struct flow *flow = context;

	if (!(payload->flags & TIL_PAYLOAD_WRITTEN))
		flow->sunk = digest(flow->sunk, payload->address, payload->data, payload->length,
		                    payload->flags & TIL_PAYLOAD_FIRST);
}

static uint32_t pick_length(const struct flow *flow, uint32_t mtu)
{
	switch (below(flow, 4)) {
	case 0:
		return below(flow, 9);
	case 1:
		return mtu * (1 + below(flow, 2)) - 3 + below(flow, 7);
	default:
		return below(flow, LONGEST);
	}
}

static void split(const struct flow *flow, struct planned *planned, uint8_t *local)
{
	uint32_t left = planned->length;

	planned->wr.sges = planned->sges;
	planned->wr.sge_count = planned->wr.opcode > TIL_WR_RDMA_READ ? 1 : 1 + below(flow, 3);
	for (uint32_t i = 0; i < planned->wr.sge_count; i++) {
		uint32_t size = i + 1 == planned->wr.sge_count ? left : below(flow, left + 1);

		planned->sges[i] = (struct til_sge){local, size, below(flow, 2) ? flow->from->mr->lkey : TIL_LKEY_ANY};
		local += size;
		left -= size;
	}
}

static void model_atomic(struct flow *flow, struct til_send_wr *wr, uint8_t *local, uint8_t *word)
{
	uint64_t before = til_load64(word);

	wr->atomic.compare_add = below(flow, 2) ? before : sim_random(flow->from->sim);
	wr->atomic.swap = sim_random(flow->from->sim);
	til_store64(local, before);
	if (wr->opcode == TIL_WR_ATOMIC_FETCH_AND_ADD)
		til_store64(word, before + wr->atomic.compare_add);
	else if (wr->atomic.compare_add == before)
		til_store64(word, wr->atomic.swap);
}

static void model(struct flow *flow, unsigned index, uint32_t offset)
{
	struct planned *planned = &flow->plan[index];
	struct til_send_wr *wr = &planned->wr;
	uint8_t *local = flow->expected_from->local[index], *remote = flow->expected_to->target + offset;
	bool is_send = wr->opcode == TIL_WR_SEND || wr->opcode == TIL_WR_SEND_WITH_IMM;

	if (wr->opcode == TIL_WR_RDMA_READ) {
		memcpy(local, remote, planned->length);
	} else if (wr->opcode > TIL_WR_RDMA_READ) {
		model_atomic(flow, wr, local, remote);
	} else if (is_send && flow->to_sink) {
		flow->expected_sunk = digest(flow->expected_sunk, 0, local, planned->length, true);
	} else if (is_send) {
		memcpy(flow->expected_to->receives[flow->arrival_count], local, planned->length);
	} else if (planned->length && below(flow, 3) == 0) {
		wr->rkey = flow->sink_region->rkey;
		wr->remote_address = offset;
		flow->expected_sunk = digest(flow->expected_sunk, offset, local, planned->length, true);
	} else {
		memcpy(remote, local, planned->length);
	}
	if (!flow->to_sink && (is_send || wr->opcode == TIL_WR_RDMA_WRITE_WITH_IMM))
		flow->arrivals[flow->arrival_count++] = index;
}

static void plan_request(struct flow *flow, unsigned index)
{
	struct planned *planned = &flow->plan[index];
	enum til_wr_opcode opcode = below(flow, TIL_WR_ATOMIC_FETCH_AND_ADD + 1);
	bool atomic = opcode > TIL_WR_RDMA_READ;
	uint32_t offset = atomic ? 8 * below(flow, ATOMIC_WORDS) : below(flow, TARGET_SIZE - LONGEST);

	planned->length = atomic ? 8 : pick_length(flow, til_qp_path_mtu(flow->from->qp));
	planned->wr = (struct til_send_wr){
	        .wr_id = index,
	        .opcode = opcode,
	        .flags = index + 1 == flow->count || below(flow, 2) ? TIL_SEND_SIGNALED : 0,
	        .imm_data = index * 0x01020304,
	        .remote_address = (uintptr_t)flow->to->memory + offset,
	        .rkey = flow->to->mr->rkey,
	};
	if (opcode < TIL_WR_RDMA_READ && planned->length <= 256 && below(flow, 2))
		planned->wr.flags |= TIL_SEND_INLINE;
	/* Without a fence, a READ may see what a later request writes. */
	if (flow->read_is_open && (atomic || opcode <= TIL_WR_RDMA_WRITE_WITH_IMM)) {
		planned->wr.flags |= TIL_SEND_FENCE;
		flow->read_is_open = false;
	}
	flow->read_is_open |= opcode == TIL_WR_RDMA_READ;
	split(flow, planned, ((struct layout *)flow->from->memory)->local[index]);
	model(flow, index, offset);
}

static void check_send_completions(struct flow *flow)
{
	const struct layout *actual = (const void *)flow->from->memory;
	struct til_wc wc;

	while (til_cq_poll(flow->from->send_cq, &wc, 1) == 1) {
		require(wc.status == TIL_WC_SUCCESS, "%s", til_qp_diagnosis(flow->from->qp));
		while (flow->completed < flow->count && !(flow->plan[flow->completed].wr.flags & TIL_SEND_SIGNALED))
			flow->completed++;
		require(wc.wr_id == flow->completed++, "request %u completed out of turn", (unsigned)wc.wr_id);
		require(!memcmp(actual->local[wc.wr_id], flow->expected_from->local[wc.wr_id],
		                flow->plan[wc.wr_id].length),
		        "request %u completed with wrong data", (unsigned)wc.wr_id);
	}
}

static void check_receive_completions(struct flow *flow)
{
	struct til_wc wc;

	while (til_cq_poll(flow->to->recv_cq, &wc, 1) == 1) {
		require(wc.status == TIL_WC_SUCCESS, "%s", til_qp_diagnosis(flow->to->qp));
		require(flow->arrived < flow->arrival_count, "a message arrived that was not sent");

		const struct planned *sent = &flow->plan[flow->arrivals[flow->arrived++]];
		bool with_imm = sent->wr.opcode != TIL_WR_SEND;

		require(wc.byte_len == sent->length && !!(wc.flags & TIL_WC_WITH_IMM) == with_imm &&
		                (!with_imm || wc.imm_data == sent->wr.imm_data) &&
		                (wc.opcode == TIL_WC_RECV) == (sent->wr.opcode != TIL_WR_RDMA_WRITE_WITH_IMM),
		        "the receive for request %u is wrong", (unsigned)sent->wr.wr_id);
	}
}

/* The application at @flow's sending end. */
static uint64_t drive(void *context, uint64_t now_ns)
{
	struct flow *flow = context, *incoming = flow->reverse;
	uint64_t wake_ns = TIL_NEVER;

	check_send_completions(flow);
	check_receive_completions(incoming);
	while (flow->posted < flow->count && flow->next_post_ns <= now_ns &&
	       til_qp_post_send(flow->from->qp, &flow->plan[flow->posted].wr, 1) == 1) {
		flow->posted++;
		flow->next_post_ns = now_ns + (below(flow, 4) ? 0 : below(flow, flow->pause_ns));
	}
	while (incoming->receives_posted < incoming->arrival_count && incoming->next_receive_ns <= now_ns) {
		post_receive(flow->from,
		             offsetof(struct layout, receives) + (size_t)LONGEST * incoming->receives_posted++,
		             LONGEST);
		incoming->next_receive_ns = now_ns + (below(flow, 4) ? 0 : below(flow, incoming->pause_ns));
	}
	if (flow->next_post_ns > now_ns)
		wake_ns = flow->next_post_ns;
	return incoming->next_receive_ns > now_ns && incoming->next_receive_ns < wake_ns ? incoming->next_receive_ns
	                                                                                 : wake_ns;
}

static bool both_are_done(void *context)
{
	const struct flow *flows = context;

	return flows[0].completed == flows[0].count && flows[1].completed == flows[1].count;
}

/* Go-back-N gives up after eight tries, so it meets only such loss as makes that all but impossible. */
static struct pair_options pick_network(uint64_t seed)
{
	static const double plain_losses[] = {0, 0.01, 0.02, 0.03}, selective_losses[] = {0, 0.02, 0.1, 0.3};
	uint64_t bits = seed * UINT64_C(0x9e3779b97f4a7c15) >> 24;
	bool selective = seed % 2;

	return (struct pair_options){
	        .sim = {.seed = seed, .ipv6 = (bits >> 2 & 3) == 0},
	        .sim.faults = {.loss = (selective ? selective_losses : plain_losses)[bits & 3],
	                       .duplication = bits >> 4 & 1 ? 0.1 : 0,
	                       .reordering = bits >> 5 & 1 ? 0.1 : 0,
	                       .corruption = bits >> 6 & 1 ? 0.005 : 0,
	                       .reorder_ns = bits >> 7 & 1 ? 100 * SIM_US : 3 * SIM_US},
	        .node = {.vlan = bits >> 8 & 1 ? 7 : 0, .poll_ns = bits >> 9 & 1 ? 3 * SIM_US : 0},
	        .qp = {.send_depth = 2u << (bits >> 10 & 3), .recv_depth = MOST_REQUESTS},
	        .selective = selective,
	        .unconnected = true,
	        .path_mtu = bits >> 12 & 3 ? 256 : 1024,
	        .first_psn = (uint32_t)(bits >> 14 & 1 ? TIL_24_BITS - (bits >> 15 & 63) : bits >> 15),
	        .memory_size = sizeof(struct layout),
	};
}

static void prepare_receiver(struct flow *flow, struct til_qp_options options)
{
	struct end *to = flow->to;

	flow->to_sink = below(flow, 3) == 0;
	flow->pause_ns = 1 + below(flow, 200 * SIM_US);
	flow->from->attributes.max_rd_atomic = to->attributes.max_dest_rd_atomic = (uint8_t)(1u << below(flow, 5));
	require_success(til_mr_register_sink(to->pd, TARGET_SIZE, on_payload, flow, &flow->sink_region));
	if (!flow->to_sink)
		return;
	options.size = sizeof(options);
	options.send_cq = to->send_cq;
	options.recv_sink = on_payload;
	options.context = flow;
	til_qp_destroy(to->qp);
	require_success(til_qp_create(to->pd, &options, &to->qp));
}

static void check_end_state(struct flow *flow)
{
	check_receive_completions(flow);
	require(flow->arrived == flow->arrival_count, "%u of %u messages arrived", flow->arrived, flow->arrival_count);
	require(flow->sunk == flow->expected_sunk, "the sinks did not get each payload once and in order");
	require(!memcmp(flow->to->memory, flow->expected_to, sizeof(struct layout)), "memory differs from the model's");
	require(til_qp_state(flow->to->qp) == TIL_QP_RTS, "%s", til_qp_diagnosis(flow->to->qp));
}

static void run(uint64_t seed, struct layout expected[2])
{
	struct pair_options options = pick_network(seed);
	struct pair *pair = pair_create(&options);
	struct flow flows[2] = {
	        {&pair->a, &pair->b, &expected[0], &expected[1], &flows[1]},
	        {&pair->b, &pair->a, &expected[1], &expected[0], &flows[0]},
	};

	for (struct flow *flow = flows; flow < flows + 2; flow++) {
		memcpy(flow->expected_from, flow->from->memory, sizeof(struct layout));
		prepare_receiver(flow, options.qp);
	}
	pair_connect(pair);
	for (struct flow *flow = flows; flow < flows + 2; flow++) {
		flow->count = 1 + below(flow, MOST_REQUESTS);
		for (unsigned i = 0; i < flow->count; i++)
			plan_request(flow, i);
		sim_set_app(flow->from->node, drive, flow);
	}
	require(sim_run_until(pair->sim, both_are_done, flows, LONG_ENOUGH), "the run hangs");
	sim_run_for(pair->sim, SIM_MS); /* Late duplicates must change nothing. */
	check_end_state(&flows[0]);
	check_end_state(&flows[1]);
	pair_destroy(pair);
}

Test(model, random_requests_over_a_faulty_network_match_their_execution_in_order)
{
	struct layout *expected = malloc(2 * sizeof(*expected));

	SIM_FOR_EACH_SEED(seed, 4000)
	run(seed, expected);
	free(expected);
}
