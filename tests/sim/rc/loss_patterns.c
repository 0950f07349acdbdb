/* Every operation survives every way of losing the first transmissions of its first twelve packets. */
#include "pair.h"

enum {
	PACKETS = 12,
	PATTERNS = 1 << PACKETS,
	MTU = 256,
	MEMORY_SIZE = 4096
};

/* Both directions count: a READ's packets are its request and its responses. */
struct pattern {
	unsigned mask, packets;
	uint32_t first_psn;
	bool spares_acks;
	bool seen[2][PACKETS];
	const struct sim_node *requester;
};

static bool drop_by_pattern(void *context, struct sim_frame *frame)
{
	struct pattern *pattern = context;
	uint32_t index = (frame->psn - pattern->first_psn) & TIL_24_BITS;
	bool *seen = &pattern->seen[frame->from == pattern->requester][index % PACKETS];

	if (!frame->bth || index >= PACKETS || *seen || (pattern->spares_acks && frame->opcode == TIL_OP_ACK))
		return true;
	*seen = true;
	return pattern->packets >= PACKETS || !(pattern->mask >> pattern->packets++ & 1);
}

struct scenario {
	enum til_wr_opcode opcode;
	unsigned messages;
	uint32_t length;
	bool spares_acks;
};

static void post_messages(struct pair *pair, const struct scenario *scenario)
{
	for (size_t i = 0, offset = 0; i < scenario->messages; i++, offset += scenario->length) {
		struct til_sge sge;
		struct til_send_wr wr =
		        request_for(&pair->a, &pair->b, scenario->opcode, offset, scenario->length, &sge);

		if (scenario->opcode == TIL_WR_ATOMIC_CMP_AND_SWP) {
			wr.atomic.compare_add = til_load64(pair->b.memory + offset);
			wr.atomic.swap = wr.atomic.compare_add + 1;
		}
		if (scenario->opcode != TIL_WR_RDMA_WRITE && scenario->opcode < TIL_WR_RDMA_READ)
			post_receive(&pair->b, offset, scenario->length);
		post_request(&pair->a, &wr);
	}
}

static void check_outcome(struct pair *pair, const struct scenario *scenario, unsigned mask)
{
	size_t size = (size_t)scenario->messages * scenario->length;
	struct til_wc spare;

	for (size_t offset = 0; offset < size; offset += scenario->length) {
		require(await_send(&pair->a, TIL_WC_SUCCESS).wr_id == offset, "out of order with mask %#x", mask);
		if (scenario->opcode != TIL_WR_RDMA_WRITE && scenario->opcode < TIL_WR_RDMA_READ)
			require(await_receive(&pair->b, TIL_WC_SUCCESS).byte_len == scenario->length, "mask %#x", mask);
	}
	sim_run_for(pair->sim, SIM_MS);
	require(!til_cq_poll(pair->a.send_cq, &spare, 1) && !til_cq_poll(pair->b.recv_cq, &spare, 1),
	        "a completion too many with mask %#x", mask);
	if (scenario->opcode <= TIL_WR_RDMA_READ)
		require(!memcmp(pair->a.memory, pair->b.memory, size), "wrong data with mask %#x", mask);
	for (size_t offset = 0; scenario->opcode > TIL_WR_RDMA_READ && offset < size; offset += scenario->length)
		require(til_load64(pair->b.memory + offset) == til_load64(pair->a.memory + offset) + 1,
		        "an atomic did not run exactly once with mask %#x", mask);
}

static void run_pattern(const struct scenario *scenario, bool selective, uint32_t first_psn, unsigned mask)
{
	struct pair *pair = pair_create(&(struct pair_options){
	        .sim.seed = mask + 1,
	        .qp = {.send_depth = 16, .recv_depth = 16},
	        .selective = selective,
	        .path_mtu = MTU,
	        .first_psn = first_psn,
	        .memory_size = MEMORY_SIZE,
	});
	struct pattern pattern = {mask, 0, first_psn, scenario->spares_acks, .requester = pair->a.node};

	sim_set_filter(pair->sim, drop_by_pattern, &pattern);
	post_messages(pair, scenario);
	check_outcome(pair, scenario, mask);
	require(!(mask & 1) || sim_port_stats(pair->a.node, 0)->lost, "the filter lost nothing with mask %#x", mask);
	pair_destroy(pair);
}

static void run_every_pattern(struct scenario scenario)
{
	FOR_EACH_MODE(selective)
	{
		for (unsigned mask = 0; mask < PATTERNS; mask++) {
			run_pattern(&scenario, selective, 1000, mask);
			run_pattern(&scenario, selective, TIL_24_BITS - PACKETS / 2, mask);
		}
	}
}

Test(every_loss_pattern, of_a_send)
{
	run_every_pattern((struct scenario){TIL_WR_SEND, 1, PACKETS * MTU - 3, true});
}

Test(every_loss_pattern, of_sends_with_immediate)
{
	run_every_pattern((struct scenario){TIL_WR_SEND_WITH_IMM, PACKETS / 2, MTU + 1, true});
}

Test(every_loss_pattern, of_a_write)
{
	run_every_pattern((struct scenario){TIL_WR_RDMA_WRITE, 1, PACKETS * MTU, true});
}

Test(every_loss_pattern, of_writes_with_immediate)
{
	run_every_pattern((struct scenario){TIL_WR_RDMA_WRITE_WITH_IMM, PACKETS / 3, 3 * MTU - 2, true});
}

Test(every_loss_pattern, of_small_sends_and_their_acks)
{
	run_every_pattern((struct scenario){TIL_WR_SEND, PACKETS / 2, 5, false});
}

Test(every_loss_pattern, of_a_read_and_its_responses)
{
	run_every_pattern((struct scenario){TIL_WR_RDMA_READ, 1, (PACKETS - 1) * MTU - 1, true});
}

Test(every_loss_pattern, of_several_reads)
{
	run_every_pattern((struct scenario){TIL_WR_RDMA_READ, PACKETS / 3, 2 * MTU, true});
}

Test(every_loss_pattern, of_fetch_and_adds)
{
	run_every_pattern((struct scenario){TIL_WR_ATOMIC_FETCH_AND_ADD, PACKETS / 2, 8, true});
}

Test(every_loss_pattern, of_compare_and_swaps)
{
	run_every_pattern((struct scenario){TIL_WR_ATOMIC_CMP_AND_SWP, PACKETS / 2, 8, true});
}
