/* Goodput, fairness and queues, all in simulated time. */
#include "pair.h"
#include "streams.h"

static struct streams_result run(struct streams_options options)
{
	struct streams_result result;

	options.duration_ns = options.duration_ns ? options.duration_ns : 5 * SIM_MS;
	require_success(streams_run(&options, &result));
	cr_expect_eq(result.wrong, 0);
	return result;
}

Test(goodput, at_one_percent_loss_stays_above_ninety_percent_with_selective_repeat)
{
	for (unsigned i = 0; i < 3; i++) {
		struct streams_options options = {
		        .selective = true, .senders = 1, .reads = i == 1, .path_mtu = i == 2 ? 1024 : 4096};
		struct streams_result lossless = run(options);

		options.loss = 0.01;
		cr_expect_geq(lossless.utilisation, 0.98);
		cr_expect_geq(run(options).gigabits, 0.9 * lossless.gigabits, "variant %u", i);
	}
}

Test(goodput, fills_a_path_longer_than_the_delay_target)
{
	cr_expect_geq(
	        run((struct streams_options){.selective = true, .senders = 1, .delay_ns = 25 * SIM_US}).utilisation,
	        0.9);
}

Test(incast, of_64_senders_into_one_mebibyte_is_full_fair_and_fails_nobody)
{
	for (unsigned i = 0; i < 3; i++) {
		struct streams_result result = run((struct streams_options){
		        .selective = true,
		        .senders = 64,
		        .buffer_bytes = 1 << 20,
		        .ecn = i == 1,
		        .stagger_ns = i == 2 ? 50 * SIM_US : 0,
		        .duration_ns = 10 * SIM_MS,
		});

		cr_expect_geq(result.utilisation, 0.9, "variant %u", i);
		cr_expect_geq(result.fairness, 0.95, "variant %u", i);
		cr_expect_eq(result.failed, 0);
	}
}

Test(incast, keeps_a_deep_buffer_nearly_empty_without_ecn)
{
	struct streams_options options = {.senders = 16, .stagger_ns = 50 * SIM_US};

	cr_expect_gt(run(options).longest_queue_bytes, 8 << 20, "plain RC fills it");
	options.selective = true;
	cr_expect_lt(run(options).longest_queue_bytes, 640 << 10);
}

Test(dcqcn, keeps_plain_senders_from_overflowing_a_marking_switch)
{
	struct streams_options options = {.senders = 4, .buffer_bytes = 2 << 20, .duration_ns = 10 * SIM_MS};

	cr_expect_gt(run(options).drop_rate, 0.1);
	options.ecn = true;
	cr_expect_lt(run(options).drop_rate, 0.01);
}

struct marking {
	bool on;
	unsigned cnps;
	uint32_t sender_qp_num;
};

static bool mark_and_inspect(void *context, struct sim_frame *frame)
{
	struct marking *marking = context;

	if (frame->bth && frame->opcode == TIL_OP_CNP) {
		marking->cnps++;
		cr_expect(frame->bth[4] == 0x40 && !frame->psn && frame->dest_qp == marking->sender_qp_num);
	} else if (frame->bth && marking->on) {
		frame->ip[1] |= TIL_ECN_MARKED << 4;
	}
	return true;
}

static uint64_t time_a_write(struct pair *pair)
{
	uint64_t start_ns = sim_now(pair->sim);

	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1 << 20);
	await_send(&pair->a, TIL_WC_SUCCESS);
	return sim_now(pair->sim) - start_ns;
}

Test(dcqcn, marks_draw_a_cnp_every_50_us_which_slows_the_sender_until_they_stop)
{
	struct pair *pair = pair_create(&(struct pair_options){.sim.ipv6 = true});
	struct marking marking = {true, 0, til_qp_num(pair->a.qp)};
	uint64_t free_ns = time_a_write(pair);

	sim_set_filter(pair->sim, mark_and_inspect, &marking);
	uint64_t marked_ns = time_a_write(pair);

	cr_expect_gt(marked_ns, 4 * free_ns);
	cr_expect(marking.cnps > 1 && marking.cnps <= 1 + marked_ns / (50 * SIM_US));
	marking.on = false;
	sim_run_for(pair->sim, 100 * SIM_MS);
	cr_expect_eq(counter(&pair->a, "rp_cnp_handled"), marking.cnps);
	cr_expect_lt(time_a_write(pair), free_ns + SIM_US);
	pair_destroy(pair);
}
