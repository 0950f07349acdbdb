/* Workers that are late, leave, die, join, or belong to another job. */
#include "requests.h"

#include <stdlib.h>

static const float one = 1;
static const uint64_t id = 5;

static struct til_ps_request *step(struct til_ps_table *table, bool sparse, float *result)
{
	return sparse ? start_rows(table, TIL_PS_PUSH_PULL, &id, 1, &one, result, NULL)
	              : start_dense(table, TIL_PS_PUSH_PULL, &one, result, NULL);
}

static struct sim_job *job_with_table(uint32_t workers, bool sparse, struct til_ps_table_options options,
                                      struct til_ps_table **tables)
{
	struct sim_job *job =
	        sim_job_create(&(struct sim_job_options){.workers = workers, .servers = 2, .spare_ranks = 1});

	options.length = !sparse;
	options.row_length = sparse;
	sim_job_open_table(job, &options, tables);
	return job;
}

Test(membership, a_round_fails_naming_the_worker_that_left_a_step_early)
{
	for (int sparse = 0; sparse < 2; sparse++) {
		struct til_ps_table *tables[2];
		struct sim_job *job = job_with_table(2, sparse, (struct til_ps_table_options){0}, tables);
		struct til_ps_request *request;
		float results[2];

		request = step(tables[0], sparse, &results[0]);
		expect_success(job, step(tables[1], sparse, &results[1]));
		expect_success(job, request);
		request = step(tables[0], sparse, &results[0]);
		expect_running(job, request);
		sim_job_remove_worker(job, 1, false);
		expect_failure(job, request, -EPIPE, "round 2 of table \"table\" cannot close: worker 1 has left");
		expect_failure(job, step(tables[0], sparse, &results[0]), -EPIPE, "worker 1 has left");
		sim_job_destroy(job);
	}
}

Test(membership, by_option_rounds_go_on_without_a_worker_that_left)
{
	for (int variant = 0; variant < 4; variant++) {
		struct til_ps_table_options options = {
		        .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS | (variant & 2 ? TIL_PS_DETERMINISTIC : 0),
		        .optimizer.rule = TIL_PS_MEAN,
		};
		bool sparse = variant & 1;
		struct til_ps_table *tables[3];
		struct sim_job *job = job_with_table(3, sparse, options, tables);
		float results[2] = {0};
		struct til_ps_request *first = step(tables[0], sparse, &results[0]);
		struct til_ps_request *last = step(tables[2], sparse, &results[1]);

		expect_running(job, first);
		sim_job_remove_worker(job, 1, false);
		expect_success(job, first);
		expect_success(job, last);
		cr_expect(results[0] == 1 && results[1] == 1, "the mean is over those who stayed, not %g", results[0]);
		sim_job_remove_worker(job, 0, false);
		expect_success(job, step(tables[2], sparse, &results[1]));
		cr_expect_eq(results[1], 1);
		sim_job_destroy(job);
	}
}

Test(membership, a_round_that_a_dying_worker_leaves_incomplete_is_never_reported_as_done)
{
	enum {
		LENGTH = 1 << 20
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .servers = 1, .elastic = true});
	struct til_ps_table_options options = {.length = LENGTH, .flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS};
	float *values = calloc(LENGTH, sizeof(float)), *result = calloc(LENGTH, sizeof(float));
	struct til_ps_table *tables[2];
	struct til_ps_request *survivor;

	sim_job_open_table(job, &options, tables);
	survivor = start_dense(tables[0], TIL_PS_PUSH_PULL, values, result, NULL);
	start_dense(tables[1], TIL_PS_PUSH, values, NULL, NULL);
	sim_run_for(job->sim, 200 * SIM_US);
	sim_job_remove_worker(job, 1, true);
	expect_failure(job, survivor, -EPIPE, "worker 1 has died");
	cr_expect_eq(ps_shard_check_rounds(sim_job_shard(job, 0)), -EPIPE, "nor is it saved");
	sim_job_destroy(job);
	free(values);
	free(result);
}

Test(membership, a_round_that_times_out_says_which_ranks_it_waited_for)
{
	struct til_ps_table *tables[4];
	struct sim_job *job = job_with_table(4, false, (struct til_ps_table_options){0}, tables);
	float results[2];

	til_log_set_level(TIL_LOG_ERROR);
	step(tables[2], false, &results[1]);
	expect_failure(job, step(tables[0], false, &results[0]), -ETIMEDOUT, "waits for workers 1, 3");
	expect_failure(job, step(tables[0], false, &results[0]), -EPIPE, "an earlier push");
	sim_job_destroy(job);
}

Test(membership, a_stale_pull_waits_for_the_slowest_worker_until_it_dies)
{
	for (int sparse = 0; sparse < 2; sparse++) {
		struct til_ps_table_options options = {.consistency = TIL_PS_STALE, .staleness = 2};
		struct til_ps_table *tables[2];
		struct sim_job *job = job_with_table(2, sparse, options, tables);
		struct til_ps_request *ahead;
		float results[2];

		expect_success(job, step(tables[0], sparse, &results[0]));
		expect_success(job, step(tables[0], sparse, &results[0]));
		ahead = step(tables[0], sparse, &results[0]);
		expect_running(job, ahead);
		expect_success(job, step(tables[1], sparse, &results[1]));
		expect_success(job, ahead);
		cr_expect_eq(results[0], 4);
		ahead = step(tables[0], sparse, &results[0]);
		expect_running(job, ahead);
		sim_job_remove_worker(job, 1, true);
		expect_success(job, ahead);
		cr_expect_eq(results[0], 5);
		sim_job_destroy(job);
	}
}

Test(membership, an_urgent_push_does_not_stand_in_for_an_earlier_one_in_a_stale_table)
{
	enum {
		COUNT = 100000
	};
	static uint64_t ids[COUNT];
	static float rows[COUNT];
	struct til_ps_table_options options = {.consistency = TIL_PS_STALE};
	struct til_ps_table *tables[2];
	struct sim_job *job = job_with_table(2, true, options, tables);
	float seen;

	for (size_t i = 0; i < COUNT; i++) {
		ids[i] = COUNT - 1 - i + id;
		rows[i] = 10;
	}
	start_rows(tables[0], TIL_PS_PUSH, ids, COUNT, rows, NULL, NULL);
	start_rows(tables[0], TIL_PS_PUSH, NULL, 0, NULL, NULL, &(struct til_ps_how){.priority = 1});
	expect_success(job, step(tables[1], true, &seen));
	cr_expect_eq(seen, 11, "the last row of worker 0's first push is there");
	sim_job_destroy(job);
}

Test(membership, a_sync_push_that_is_given_up_in_the_queue_stops_those_behind_it)
{
	struct til_ps_table *tables[2];
	struct sim_job *job = job_with_table(2, false, (struct til_ps_table_options){0}, tables);
	float results[3];
	struct til_ps_request *first = step(tables[0], false, &results[0]);
	struct til_ps_request *second =
	        start_dense(tables[0], TIL_PS_PUSH, &one, NULL, &(struct til_ps_how){.timeout_ns = SIM_MS});
	struct til_ps_request *third = step(tables[0], false, &results[1]);

	expect_failure(job, second, -ETIMEDOUT, "an earlier request");
	expect_success(job, step(tables[1], false, &results[2]));
	expect_success(job, first);
	expect_failure(job, third, -EPIPE, "out of step");
	sim_job_destroy(job);
}

Test(membership, a_newcomer_holds_nobody_up_until_it_pushes_and_then_starts_level_with_the_slowest)
{
	struct til_ps_table_options options = {.length = 1, .consistency = TIL_PS_STALE, .staleness = 1};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1, .spare_ranks = 1});
	struct til_ps_table *initial, *newcomer;
	struct til_ps_request *ahead;
	struct ps_table_spec spec;
	uint32_t table = sim_job_add_table(job, &options, &spec);
	float results[2];

	cr_assert_eq(ps_worker_table(job->workers[0]->worker, table, &spec, false, &initial), 0);
	for (int i = 0; i < 10; i++)
		expect_success(job, step(initial, false, &results[0]));
	cr_assert(sim_job_start_worker(job, 1));
	cr_assert_eq(ps_worker_table(job->workers[1]->worker, table, &spec, false, &newcomer), 0);
	for (int i = 0; i < 10; i++) {
		expect_success(job, step(initial, false, &results[0]));
		expect_success(job, start_dense(newcomer, TIL_PS_PULL, NULL, &results[1], NULL));
	}
	cr_expect_eq(results[1], 20);
	expect_success(job, step(newcomer, false, &results[1]));
	for (int i = 0; i < 2; i++)
		expect_success(job, step(initial, false, &results[0]));
	ahead = step(initial, false, &results[0]);
	expect_running(job, ahead);
	expect_success(job, step(newcomer, false, &results[1]));
	expect_success(job, ahead);
	cr_expect_eq(results[0], 25);
	sim_job_destroy(job);
}

static bool passes_unless_from_worker_1_to_shard_1(void *context, struct sim_frame *frame)
{
	const struct sim_job *job = context;

	return frame->from != job->workers[1]->node || memcmp(frame->data, sim_mac(job->servers[1]->node, 0), 6) != 0;
}

Test(membership, a_newcomer_that_starts_at_different_rounds_on_two_shards_deadlocks_nobody)
{
	struct til_ps_table_options options = {.row_length = 1, .consistency = TIL_PS_STALE};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2, .spare_ranks = 1});
	struct til_ps_table *initial, *newcomer;
	struct til_ps_request *first, *ahead, *behind;
	struct ps_table_spec spec;
	uint32_t table = sim_job_add_table(job, &options, &spec);
	const uint64_t ids[8] = {1, 2, 3, 4, 5, 6, 7, 8}; /* On both shards. */
	float ones[8] = {1, 1, 1, 1, 1, 1, 1, 1}, results[2][8];

	cr_assert_eq(ps_worker_table(job->workers[0]->worker, table, &spec, false, &initial), 0);
	cr_assert(sim_job_start_worker(job, 1));
	cr_assert_eq(ps_worker_table(job->workers[1]->worker, table, &spec, false, &newcomer), 0);

	/* Shard 0 takes the newcomer's first push at round 0, and shard 1 at round 3. */
	sim_set_filter(job->sim, passes_unless_from_worker_1_to_shard_1, job);
	first = start_rows(newcomer, TIL_PS_PUSH_PULL, ids, 8, ones, results[1], NULL);
	expect_running(job, first);
	for (int i = 0; i < 3; i++)
		expect_success(job, start_rows(initial, TIL_PS_PUSH, ids, 8, ones, NULL, NULL));
	ahead = start_rows(initial, TIL_PS_PULL, ids, 8, NULL, results[0], NULL);
	sim_set_filter(job->sim, NULL, NULL);
	expect_success(job, first);
	for (int i = 0; i < 2; i++) {
		expect_running(job, ahead);
		expect_success(job, start_rows(newcomer, TIL_PS_PUSH_PULL, ids, 8, ones, results[1], NULL));
	}
	expect_success(job, ahead);

	behind = start_rows(newcomer, TIL_PS_PUSH_PULL, ids, 8, ones, results[1], NULL);
	expect_running(job, behind);
	expect_success(job, start_rows(initial, TIL_PS_PUSH_PULL, ids, 8, ones, results[0], NULL));
	expect_success(job, behind);
	for (int i = 0; i < 8; i++)
		cr_expect_eq(results[0][i], 8, "row %d", i);
	sim_job_destroy(job);
}

static bool starts_with_forged(struct sim_job *job, void (*forge)(struct ps_membership *membership))
{
	job->workers[1] = sim_process_start(job, TIL_PS_WORKER, 1);
	job->workers[1]->forge = forge;
	return sim_job_await_start(job->workers[1]);
}

static void change_token(struct ps_membership *membership)
{
	membership->token[0] ^= 1;
}

static void claim_earlier_incarnation(struct ps_membership *membership)
{
	membership->incarnation--;
}

Test(membership, a_worker_with_the_wrong_token_is_refused_by_name)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1, .spare_ranks = 1});

	cr_expect_not(starts_with_forged(job, change_token));
	cr_expect(strstr(job->workers[1]->failure, "it refused the connection: the job token is wrong"), "%s",
	          job->workers[1]->failure);
	cr_expect(strstr(job->workers[1]->failure, "server 0"), "%s", job->workers[1]->failure);
	sim_job_destroy(job);
}

Test(membership, a_dropped_worker_cannot_connect_in_the_place_of_its_replacement)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1, .spare_ranks = 1});

	cr_expect_not(starts_with_forged(job, claim_earlier_incarnation));
	cr_expect(strstr(job->workers[1]->failure, "dropped from the job, and another is worker 1"), "%s",
	          job->workers[1]->failure);
	sim_job_destroy(job);
}

Test(membership, a_server_that_falls_silent_is_named)
{
	struct til_ps_table *tables[1];
	struct sim_job *job = job_with_table(1, false, (struct til_ps_table_options){0}, tables);
	float result;

	sim_isolate(job->servers[0]->node, true);
	expect_failure(job, step(tables[0], false, &result), -ECONNABORTED, "lost its connection to server 0");
	sim_job_destroy(job);
}

static void overhear_drop(void *why, struct sim_process *from, struct sim_process *to, const struct ps_message *message)
{
	(void)from, (void)to;
	if (message->type == PS_DROP)
		ps_message_text(message, why, TIL_ERROR_MAX);
}

Test(membership, a_shard_reports_a_broken_connection_only_after_its_worker_has_had_the_chance)
{
	struct til_ps_table *tables[2];
	struct sim_job *job = job_with_table(2, false, (struct til_ps_table_options){0}, tables);
	char why[TIL_ERROR_MAX] = "";
	float result;

	job->tap = overhear_drop;
	job->tap_context = why;
	expect_running(job, step(tables[1], false, &result));
	sim_cut(job->workers[1]->node, job->scheduler->node, true);
	sim_process_exit(job->workers[1]);
	sim_run_for(job->sim, SIM_S);
	cr_expect_str_empty(why);
	sim_run_for(job->sim, 2 * SIM_S);
	cr_expect(strstr(why, "lost its connection to worker 1: "), "%s", why);
	sim_job_destroy(job);
}

static bool is_not_an_answer(void *server_node, struct sim_frame *frame)
{
	enum {
		ACKNOWLEDGE = 0x11
	};

	return frame->from != server_node || frame->opcode == ACKNOWLEDGE;
}

Test(membership, a_shard_reports_a_lost_answer_whose_worker_has_nothing_to_resend)
{
	struct til_ps_table *tables[1];
	struct sim_job *job = job_with_table(1, false, (struct til_ps_table_options){0}, tables);
	float result;

	sim_set_filter(job->sim, is_not_an_answer, job->servers[0]->node);
	step(tables[0], false, &result);
	sim_run_for(job->sim, SIM_S);
	sim_set_link(job->servers[0]->node, 0, false);
	sim_run_for(job->sim, 20 * SIM_S);
	cr_expect(strstr(job->workers[0]->failure, "server 0 lost its connection to worker 0: "), "%s",
	          job->workers[0]->failure);
	sim_job_destroy(job);
}

Test(membership, a_worker_whose_job_has_already_failed_does_not_connect)
{
	struct ps_worker_options options = {.worker_count = 1, .worker_capacity = 1, .shard_count = 1};
	struct ps_worker *worker;

	cr_assert_eq(ps_worker_create(&options, &worker), 0);
	ps_worker_fail(worker, "the data is gone");
	cr_expect_eq(ps_worker_connect(worker, false, 0), -ECONNABORTED);
	cr_expect_str_eq(til_last_error(), "the data is gone");
	ps_worker_destroy(worker);
}
