/* Payloads that the card reads late, and whose CRCs a fan-out region keeps. */
#include "pair.h"

#include <stdlib.h>
#include <tillite/fanout.h>

enum {
	SIZE = 8 * TIL_FANOUT_BLOCK + 3500
};

static struct pair *create(struct til_fanout **fanout)
{
	struct pair *pair = pair_create(&(struct pair_options){
	        .node.port.ring_delay_ns = 20 * SIM_US, .path_mtu = 4096, .memory_size = 2 * SIZE});

	sim_register_memory(pair->a.node, pair->a.memory, 2 * SIZE);
	require_success(til_fanout_create(sim_stack(pair->a.node), pair->a.memory, SIZE, fanout));
	return pair;
}

/* @return How many bytes were sent without being read. */
static uint64_t write_range(struct pair *pair, size_t offset, uint32_t length)
{
	uint64_t before = counter(&pair->a, "tx_crc_reused_bytes");

	memset(pair->b.memory + offset, 0, length);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, offset, length);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_arr_eq(pair->b.memory + offset, pair->a.memory + offset, length);
	return counter(&pair->a, "tx_crc_reused_bytes") - before;
}

Test(fanout, keeps_the_crcs_of_each_path_mtu_apart)
{
	struct til_fanout *fanout;
	struct pair *pair = create(&fanout), *others[2];

	for (int i = 0; i < 2; i++) {
		pair->a.attributes.path_mtu = pair->b.attributes.path_mtu = 2048 >> i;
		others[i] = pair_add(pair, &(struct til_qp_options){0});
		cr_assert_eq(til_qp_path_mtu(others[i]->a.qp), 2048 >> i);
	}
	for (int again = 0; again < 2; again++) {
		cr_expect_eq(write_range(pair, 0, SIZE), again ? SIZE : 0);
		cr_expect_eq(write_range(others[0], 0, SIZE), again ? SIZE : 0);
		cr_expect_eq(write_range(others[1], 0, SIZE), again ? SIZE - SIZE % 1024 : 0);
	}
	cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), 0);
	free(others[0]);
	free(others[1]);
	pair_destroy(pair);
}

Test(fanout, reads_again_what_has_changed_or_is_cut_elsewhere)
{
	struct til_fanout *fanout;
	struct pair *pair = create(&fanout);

	write_range(pair, 0, SIZE);
	pair->a.memory[4095]++;
	pair->a.memory[4096]++;
	til_fanout_invalidate(fanout, 4095, 2);
	cr_expect_eq(write_range(pair, 0, SIZE), SIZE - 2 * 4096);
	cr_expect_eq(write_range(pair, 1024, 8192), 0, "off the boundaries");
	cr_expect_eq(write_range(pair, 4096, 2048), 0, "half a payload");
	cr_expect_eq(write_range(pair, 8 * 4096, 8192), 0, "past the end");
	til_fanout_invalidate(fanout, SIZE - 1, SIZE_MAX);
	cr_expect_eq(write_range(pair, 0, SIZE), 8 * 4096);
	cr_expect_eq(counter(&pair->a, "tx_zero_copy_bytes"), counter(&pair->a, "tx_bytes"));
	cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), 0);
	pair_destroy(pair);
}

Test(fanout, an_unreported_change_fails_the_icrc_and_is_repaired)
{
	struct til_fanout *fanout;
	struct pair *pair = create(&fanout);

	write_range(pair, 0, SIZE);
	pair->a.memory[5000]++;
	write_range(pair, 0, SIZE);
	cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), 1);
	pair_destroy(pair);
}

Test(fanout, memory_may_change_under_a_request_only_while_it_is_paused)
{
	for (int paused = 0; paused < 2; paused++) {
		struct til_fanout *fanout;
		struct pair *pair = create(&fanout);

		write_range(pair, 0, 4);
		til_fanout_pause(fanout, paused);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 4096);
		sim_run_for(pair->sim, 10 * SIM_US);
		pair->a.memory[0]++;
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(sim_port_stats(pair->a.node, 0)->changed_in_ring, !paused);
		cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), !paused);
		pair_destroy(pair);
	}
}

Test(fanout, refuses_an_empty_or_overlapping_range)
{
	struct til_fanout *fanout, *second;
	struct pair *pair = create(&fanout);
	struct til_stack *stack = sim_stack(pair->a.node);

	cr_expect_eq(til_fanout_create(stack, pair->b.memory, 0, &second), -EINVAL);
	cr_expect_eq(til_fanout_create(stack, pair->a.memory + SIZE - 1, 8, &second), -EINVAL);
	expect_text(til_last_error(), "overlap");
	til_fanout_destroy(fanout);
	cr_expect_eq(til_fanout_create(stack, pair->a.memory + SIZE - 1, 8, &second), 0);
	pair_destroy(pair);
}
