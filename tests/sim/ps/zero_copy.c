/* Answers that the server's card reads from the live table, some time after the stack has built their frames. */
#include "requests.h"

#include "wire/headers.h"
#include <stdlib.h>
#include <tillite/counters.h>

enum {
	MOST_WORKERS = 8,
	LENGTH = 65536 + 300, /* The last packet is short, yet large enough to stay in place. */
	BYTES = LENGTH * sizeof(float),
	SET_VALUE = 7000
};

struct rig {
	struct sim_job *job;
	struct sim_node *server;
	uint32_t count;
	struct member {
		struct til_ps_table *table;
		float pushed[LENGTH], pulled[LENGTH];
		uint32_t round, last_round;
		size_t wrong;
		struct rig *rig;
	} members[MOST_WORKERS + 1];
};

/* No two payloads of an answer are alike, so a CRC from the wrong place or round shows. */
static float pattern(size_t at)
{
	return (float)(at % 1021 + 1);
}

static size_t count_wrong(const float *values, uint32_t multiple)
{
	size_t wrong = 0;

	for (size_t at = 0; at < LENGTH; at++)
		wrong += values[at] != pattern(at) * (float)multiple;
	return wrong;
}

static void fill(float *values, uint32_t multiple)
{
	for (size_t at = 0; at < LENGTH; at++)
		values[at] = pattern(at) * (float)multiple;
}

/* The member after the last is an observer. */
static struct rig *rig_create(struct sim_job_options job, struct til_ps_table_options table)
{
	struct rig *rig = calloc(1, sizeof(*rig));
	struct ps_table_spec spec;
	uint32_t id;

	job.servers = job.spare_ranks = 1;
	job.server_node.port.ring_delay_ns = 50 * SIM_US;
	table.length = LENGTH;
	rig->job = sim_job_create(&job);
	rig->server = rig->job->servers[0]->node;
	rig->count = job.workers;
	id = sim_job_add_table(rig->job, &table, &spec);
	cr_assert(sim_job_start_worker(rig->job, job.workers));
	for (uint32_t rank = 0; rank <= job.workers; rank++) {
		struct member *member = &rig->members[rank];

		cr_assert_eq(ps_worker_table(rig->job->workers[rank]->worker, id, &spec, false, &member->table), 0);
		member->rig = rig;
		fill(member->pushed, 1);
	}
	return rig;
}

static uint64_t counter(const struct sim_node *node, const char *name)
{
	struct til_counters counters;

	til_stack_read_counters(sim_stack(node), &counters);
	cr_assert_geq(til_counter_find(name), 0);
	return counters.values[til_counter_find(name)];
}

static void rig_finish(struct rig *rig)
{
	sim_run_for(rig->job->sim, SIM_MS);
	cr_assert_eq(sim_port_stats(rig->server, 0)->changed_in_ring, 0);
	for (uint32_t rank = 0; rank <= rig->count; rank++)
		cr_assert_eq(counter(rig->job->workers[rank]->node, "rx_icrc_encapsulated"), 0, "worker %u", rank);
	sim_job_destroy(rig->job);
	free(rig);
}

static struct til_ps_request *start(struct member *member, enum til_ps_operation operation)
{
	return start_dense(member->table, operation, member->pushed, member->pulled, NULL);
}

/* Each worker starts its next round at once, whether or not the server has its ACKs. */
static void next_round(void *context, int status)
{
	struct member *member = context;

	member->wrong += status          ? 1
	                 : member->round ? count_wrong(member->pulled, member->round * member->rig->count)
	                                 : 0;
	if (member->round++ < member->last_round)
		start_dense(member->table, TIL_PS_PUSH_PULL, member->pushed, member->pulled,
		            &(struct til_ps_how){.done = next_round, .context = member});
}

static void start_rounds(struct rig *rig, uint32_t rounds)
{
	for (struct member *member = rig->members; member < rig->members + rig->count; member++) {
		member->last_round = rounds;
		next_round(member, 0);
	}
}

static bool have_finished(void *context)
{
	const struct rig *rig = context;

	for (uint32_t rank = 0; rank < rig->count; rank++)
		if (rig->members[rank].round <= rig->members[rank].last_round)
			return false;
	return true;
}

static void expect_exact_sums(struct rig *rig)
{
	cr_assert(sim_run_until(rig->job->sim, have_finished, rig, TIME_LIMIT));
	for (uint32_t rank = 0; rank < rig->count; rank++)
		cr_assert_eq(rig->members[rank].wrong, 0, "worker %u", rank);
}

static void expect_one_crc_and_no_copy(const struct rig *rig, uint64_t rounds)
{
	uint64_t in_place = counter(rig->server, "tx_zero_copy_bytes");

	cr_expect_eq(in_place, rounds * rig->count * BYTES);
	cr_expect_eq(in_place - counter(rig->server, "tx_crc_reused_bytes"), rounds * BYTES);
}

Test(zero_copy, eight_workers_cost_one_crc_pass_and_no_copy)
{
	static const uint32_t mtus[] = {4200, 2200, 1500};

	for (size_t i = 0; i < COUNT_OF(mtus); i++) {
		struct sim_job_options job = {.workers = 8, .sim = {.ipv6 = i == 1, .port.mtu = mtus[i]}};
		struct rig *rig = rig_create(job, (struct til_ps_table_options){.flags = i ? 0 : TIL_PS_DETERMINISTIC});

		start_rounds(rig, 3);
		expect_exact_sums(rig);
		if (mtus[i] > 1500) {
			expect_one_crc_and_no_copy(rig, 3);
		} else {
			cr_expect_eq(counter(rig->server, "tx_zero_copy_bytes"), 3 * 8 * (BYTES - BYTES % 1024));
			cr_expect_eq(counter(rig->server, "tx_crc_reused_bytes"), 3 * 7 * (BYTES - BYTES % 1024));
		}
		rig_finish(rig);
	}
}

Test(zero_copy, chunks_of_whole_rows_share_their_crcs_too)
{
	struct til_ps_table_options table = {.row_length = 109,
	                                     .optimizer = til_ps_optimizer_defaults(TIL_PS_ROWWISE_ADAGRAD, 0.1)};
	struct rig *rig = rig_create((struct sim_job_options){.workers = 2}, table);
	struct til_ps_request *first = start(&rig->members[0], TIL_PS_PUSH_PULL);

	expect_success(rig->job, start(&rig->members[1], TIL_PS_PUSH_PULL));
	expect_success(rig->job, first);
	cr_expect_arr_eq(rig->members[0].pulled, rig->members[1].pulled, BYTES);
	expect_one_crc_and_no_copy(rig, 1);
	rig_finish(rig);
}

Test(zero_copy, tables_that_change_under_their_answers_or_are_converted_are_copied)
{
	static const struct til_ps_table_options tables[] = {
	        {.consistency = TIL_PS_ASYNC}, {.consistency = TIL_PS_STALE}, {.type = TIL_PS_BFLOAT16}};

	for (size_t i = 0; i < COUNT_OF(tables); i++) {
		struct rig *rig = rig_create((struct sim_job_options){.workers = 1}, tables[i]);

		expect_success(rig->job, start(rig->members, TIL_PS_PULL));
		cr_expect_eq(counter(rig->server, "tx_zero_copy_bytes"), 0);
		rig_finish(rig);
	}
}

Test(zero_copy, sums_are_exact_under_loss_while_an_observer_pulls)
{
	SIM_FOR_EACH_SEED(seed, 8)
	{
		struct sim_job_options job = {
		        .workers = 1 + seed % 4,
		        .sim = {seed, .faults = {.loss = 0.05, .duplication = 0.02, .reordering = 0.05}},
		        .server_node.stack.plain_rc = seed > 4,
		};
		struct rig *rig = rig_create(job, (struct til_ps_table_options){0});
		struct member *observer = &rig->members[job.workers];

		start_rounds(rig, 6);
		while (!have_finished(rig)) {
			expect_success(rig->job, start(observer, TIL_PS_PULL));
			cr_assert_eq(count_wrong(observer->pulled, (uint32_t)observer->pulled[0]), 0);
		}
		expect_exact_sums(rig);
		cr_assert_gt(counter(rig->server, "roce_adp_retrans"), 0);
		cr_assert_geq(counter(rig->server, "tx_zero_copy_bytes"), 6 * job.workers * (uint64_t)BYTES);
		rig_finish(rig);
	}
}

static bool loses_acks_to_server(void *server, struct sim_frame *frame)
{
	return frame->from == server || !frame->bth || frame->opcode != TIL_OP_ACK;
}

static bool has_resent(void *server)
{
	return counter(server, "roce_adp_retrans");
}

Test(zero_copy, the_next_round_spoils_no_retransmission_that_is_still_in_the_ring)
{
	struct sim_job_options job = {.workers = 1, .server_node.stack.plain_rc = true};
	struct rig *rig = rig_create(job, (struct til_ps_table_options){0});

	sim_set_filter(rig->job->sim, loses_acks_to_server, rig->server);
	expect_success(rig->job, start(rig->members, TIL_PS_PULL));
	cr_assert(sim_run_until(rig->job->sim, has_resent, rig->server, TIME_LIMIT));
	sim_set_filter(rig->job->sim, NULL, NULL);
	start_rounds(rig, 1);
	expect_exact_sums(rig);
	rig_finish(rig);
}

static bool is_answering(void *server)
{
	return counter(server, "tx_zero_copy_bytes");
}

/* Worker 1's pull has its first frames in the server's ring when worker 0's set starts. */
static struct til_ps_request *set_during_pull(struct rig *rig, struct til_ps_request **pull)
{
	*pull = start(&rig->members[1], TIL_PS_PULL);
	cr_assert(sim_run_until(rig->job->sim, is_answering, rig->server, TIME_LIMIT));
	fill(rig->members[0].pushed, SET_VALUE);
	return start(&rig->members[0], TIL_PS_SET);
}

static void expect_pull_of_the_set(struct rig *rig)
{
	uint64_t before = counter(rig->server, "tx_zero_copy_bytes");

	expect_success(rig->job, start(rig->members, TIL_PS_PULL));
	cr_assert_eq(count_wrong(rig->members->pulled, SET_VALUE), 0);
	cr_assert_eq(counter(rig->server, "tx_zero_copy_bytes") - before, BYTES, "zero copy resumes");
}

Test(zero_copy, a_set_waits_for_a_slow_workers_answer)
{
	struct rig *rig = rig_create((struct sim_job_options){.workers = 2}, (struct til_ps_table_options){0});
	struct til_ps_request *pull, *set = set_during_pull(rig, &pull);

	sim_freeze(rig->job->workers[1]->node, 20 * SIM_MS);
	expect_running(rig->job, set);
	expect_success(rig->job, pull);
	cr_expect_eq(count_wrong(rig->members[1].pulled, 0), 0, "the pull has the values from before the set");
	expect_success(rig->job, set);
	expect_pull_of_the_set(rig);
	rig_finish(rig);
}

Test(zero_copy, a_set_outlasts_a_dead_workers_answer)
{
	for (int is_reported = 0; is_reported < 2; is_reported++) {
		struct rig *rig = rig_create((struct sim_job_options){.workers = 2}, (struct til_ps_table_options){0});
		struct til_ps_request *pull, *set = set_during_pull(rig, &pull);

		sim_isolate(rig->job->workers[1]->node, true);
		expect_running(rig->job, set);
		if (is_reported)
			sim_job_remove_worker(rig->job, 1, true);
		expect_success(rig->job, set);
		expect_pull_of_the_set(rig);
		rig_finish(rig);
	}
}

Test(zero_copy, a_staged_set_is_dropped_with_its_worker_or_its_job)
{
	for (int job_ends = 0; job_ends < 2; job_ends++) {
		struct rig *rig = rig_create((struct sim_job_options){.workers = 2}, (struct til_ps_table_options){0});
		struct til_ps_request *pull, *set = set_during_pull(rig, &pull);

		sim_freeze(rig->job->workers[1]->node, 20 * SIM_MS);
		expect_running(rig->job, set);
		if (!job_ends) {
			sim_job_remove_worker(rig->job, 0, true);
			expect_success(rig->job, pull);
			expect_success(rig->job, start(&rig->members[1], TIL_PS_PULL));
			cr_expect_eq(count_wrong(rig->members[1].pulled, 0), 0);
			cr_expect_gt(counter(rig->server, "tx_crc_reused_bytes"), 0);
		}
		rig_finish(rig);
	}
}

Test(zero_copy, a_set_does_not_wait_for_an_answer_that_needs_the_setters_push)
{
	struct rig *rig = rig_create((struct sim_job_options){.workers = 2}, (struct til_ps_table_options){0});
	struct til_ps_request *waiting = start(&rig->members[1], TIL_PS_PUSH_PULL);

	expect_running(rig->job, waiting);
	expect_success(rig->job, start(rig->members, TIL_PS_SET));
	expect_success(rig->job, start(rig->members, TIL_PS_PUSH));
	expect_success(rig->job, waiting);
	cr_expect_eq(count_wrong(rig->members[1].pulled, 3), 0);
	rig_finish(rig);
}

Test(zero_copy, sets_and_pulls_at_random_times_spoil_no_frame)
{
	SIM_FOR_EACH_SEED(seed, 12)
	{
		struct sim_job_options job = {.workers = 4, .sim = {seed, .faults.loss = seed % 2 * 0.03}};
		struct rig *rig = rig_create(job, (struct til_ps_table_options){0});
		struct til_ps_request *requests[5];

		for (uint32_t rank = 0; rank < COUNT_OF(requests); rank++) {
			bool sets = rank == seed % 5 || sim_random(rig->job->sim) % 4 == 0;

			fill(rig->members[rank].pushed, SET_VALUE);
			requests[rank] = start(&rig->members[rank], sets ? TIL_PS_SET : TIL_PS_PULL);
			sim_run_for(rig->job->sim, sim_random(rig->job->sim) % (80 * SIM_US));
		}
		for (uint32_t rank = 0; rank < COUNT_OF(requests); rank++)
			expect_success(rig->job, requests[rank]);
		sim_run_for(rig->job->sim, SIM_MS);
		expect_pull_of_the_set(rig);
		rig_finish(rig);
	}
}
