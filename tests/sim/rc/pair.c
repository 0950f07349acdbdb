#include "pair.h"

#include <stdlib.h>
#include <tillite/crc.h>

enum {
	CQ_DEPTH = 4096,
	MEMORY_SIZE = 1 << 20,
	TIMEOUT_OF_262_US = 6
};

void fill_randomly(struct sim *sim, void *memory, size_t size)
{
	uint64_t word = sim_random(sim);

	for (size_t at = 0; at + sizeof(word) <= size; at += sizeof(word)) {
		word = word * UINT64_C(6364136223846793005) + 1;
		til_store64((uint8_t *)memory + at, word ^ word >> 29);
	}
}

static void count_event(void *context, const struct til_event *event)
{
	((struct end *)context)->events[event->type]++;
}

static void make_qp(struct end *end, struct til_qp_options options)
{
	options.size = sizeof(options);
	options.send_cq = options.send_cq ? options.send_cq : end->send_cq;
	options.recv_cq = end->recv_cq;
	if (!options.context) {
		options.context = end;
		options.event_handler = count_event;
	}
	require_success(til_qp_create(end->pd, &options, &end->qp));
}

static void make_end(struct end *end, struct sim *sim, const struct pair_options *options)
{
	size_t size = options->memory_size ? options->memory_size : MEMORY_SIZE;

	end->sim = sim;
	end->node = sim_add_node(sim, &options->node);
	end->memory = malloc(size);
	fill_randomly(sim, end->memory, size);
	require_success(til_pd_create(sim_stack(end->node), &end->pd));
	require_success(til_cq_create(sim_stack(end->node), size < MEMORY_SIZE ? 128 : CQ_DEPTH, &end->send_cq));
	require_success(til_cq_create(sim_stack(end->node), size < MEMORY_SIZE ? 128 : CQ_DEPTH, &end->recv_cq));
	require_success(til_mr_register(end->pd, end->memory, size, ALL_ACCESS, &end->mr));
	make_qp(end, options->qp);
	end->attributes = (struct til_qp_attributes){
	        .size = sizeof(end->attributes),
	        .rq_psn = options->first_psn,
	        .sq_psn = options->first_psn,
	        .path_mtu = options->path_mtu ? options->path_mtu : 1024,
	        .extensions = options->selective ? TIL_EXTENSION_SELECTIVE_REPEAT : 0,
	        .access = ALL_ACCESS,
	        .max_dest_rd_atomic = TIL_MAX_RD_ATOMIC,
	        .max_rd_atomic = TIL_MAX_RD_ATOMIC,
	        .min_rnr_timer = 1,
	        .timeout = TIMEOUT_OF_262_US,
	        .retry_cnt = 7,
	        .rnr_retry = 7,
	};
}

static void end_connect(struct end *end, const struct end *peer)
{
	end->attributes.peer = *sim_address(peer->node);
	end->attributes.dest_qp_num = til_qp_num(peer->qp);
	require_success(til_qp_modify(end->qp, TIL_QP_RTS, &end->attributes));
}

void pair_connect(struct pair *pair)
{
	end_connect(&pair->a, &pair->b);
	end_connect(&pair->b, &pair->a);
}

struct pair *pair_create(const struct pair_options *options)
{
	struct pair *pair = calloc(1, sizeof(*pair));

	pair->sim = sim_create(&options->sim);
	make_end(&pair->a, pair->sim, options);
	make_end(&pair->b, pair->sim, options);
	if (options->direct)
		sim_add_direct_link(pair->a.node, pair->b.node);
	if (!options->unconnected && options->qp.type == TIL_QP_RC) {
		pair_connect(pair);
		sim_run_for(pair->sim, 50 * SIM_US); /* For the neighbours to be found. */
	}
	return pair;
}

struct pair *pair_add(const struct pair *pair, const struct til_qp_options *options)
{
	return pair_add_with(pair, options, options);
}

struct pair *pair_add_with(const struct pair *pair, const struct til_qp_options *at_a,
                           const struct til_qp_options *at_b)
{
	struct pair *added = malloc(sizeof(*added));

	*added = *pair;
	make_qp(&added->a, *at_a);
	make_qp(&added->b, *at_b);
	pair_connect(added);
	return added;
}

void pair_destroy(struct pair *pair)
{
	sim_destroy(pair->sim);
	free(pair->a.memory);
	free(pair->b.memory);
	free(pair);
}

struct til_send_wr request_for(const struct end *from, const struct end *to, enum til_wr_opcode opcode, size_t offset,
                               uint32_t length, struct til_sge *sge)
{
	*sge = (struct til_sge){from->memory + offset, length, from->mr->lkey};
	return (struct til_send_wr){
	        .wr_id = offset,
	        .sges = sge,
	        .sge_count = 1,
	        .opcode = opcode,
	        .flags = TIL_SEND_SIGNALED,
	        .imm_data = 0x11223344,
	        .remote_address = (uintptr_t)to->memory + offset,
	        .rkey = to->mr->rkey,
	        .atomic = {.compare_add = 1},
	};
}

void post_request(struct end *end, const struct til_send_wr *wr)
{
	int result = til_qp_post_send(end->qp, wr, 1);

	require(result == 1, "posting gave %d: %s", result, til_last_error());
}

void post(struct end *from, const struct end *to, enum til_wr_opcode opcode, size_t offset, uint32_t length)
{
	struct til_sge sge;
	struct til_send_wr wr = request_for(from, to, opcode, offset, length, &sge);

	post_request(from, &wr);
}

void post_receive(struct end *end, size_t offset, uint32_t length)
{
	struct til_sge sge = {end->memory + offset, length, end->mr->lkey};

	require_success(til_qp_post_recv(end->qp, &(struct til_recv_wr){offset, &sge, 1}, 1));
}

static struct til_wc await(struct end *end, struct til_cq *cq, enum til_wc_status status)
{
	struct til_wc wc;

	require(sim_run_until_completion(end->sim, cq, &wc, LONG_ENOUGH), "nothing completed");
	require(wc.status == status, "expected %s, not %s: %s", til_wc_status_str(status), til_wc_status_str(wc.status),
	        til_qp_diagnosis(end->qp));
	return wc;
}

struct til_wc await_send(struct end *end, enum til_wc_status status)
{
	return await(end, end->send_cq, status);
}

struct til_wc await_receive(struct end *end, enum til_wc_status status)
{
	return await(end, end->recv_cq, status);
}

uint64_t counter(const struct end *end, const char *name)
{
	struct til_counters counters;
	int index = til_counter_find(name);

	require_success(index);
	til_stack_read_counters(sim_stack(end->node), &counters);
	return counters.values[index];
}

void reseal(struct sim_frame *frame)
{
	size_t length = (size_t)(frame->data + frame->length - frame->ip) - TIL_ICRC_SIZE;

	til_store32(frame->ip + length, htole32(til_icrc(frame->ip, length)));
}
