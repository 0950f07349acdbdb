/* What tables compute, through the whole path from a worker's buffer and back. */
#include "requests.h"

#include "ps_round.h"
#include "store/reduce.h"
#include <math.h>
#include <stdlib.h>

Test(tables, a_pull_before_any_push_gives_the_initial_values_in_every_mode)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .servers = 2});

	for (int mode = TIL_PS_SYNC; mode <= TIL_PS_STALE; mode++) {
		struct til_ps_table *dense[2], *sparse[2];
		struct til_ps_table_options options = {.length = 3, .consistency = mode, .initial_mean = 2.5};
		float values[3] = {0}, rows[3] = {0}, expected[] = {2.5f, 2.5f, 2.5f};

		sim_job_open_table(job, &options, dense);
		options.length = 0;
		options.row_length = 3;
		sim_job_open_table(job, &options, sparse);
		expect_success(job, start_dense(dense[1], TIL_PS_PULL, NULL, values, NULL));
		expect_success(job, start_rows(sparse[1], TIL_PS_PULL, (uint64_t[]){7}, 1, NULL, rows, NULL));
		cr_expect_arr_eq(values, expected, sizeof(expected), "dense, mode %d", mode);
		cr_expect_arr_eq(rows, expected, sizeof(expected), "sparse, mode %d", mode);
	}
	sim_job_destroy(job);
}

Test(tables, every_key_arrives_in_requests_of_1_100_and_100000)
{
	static const size_t counts[] = {1, 100, 100000};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 3});
	uint64_t *ids = calloc(100000, sizeof(*ids));
	int32_t *rows = calloc(100000, 3 * sizeof(*rows));

	for (size_t run = 0; run < COUNT_OF(counts); run++) {
		struct til_ps_table *table;
		size_t wrong = 0;

		sim_job_open_table(job, &(struct til_ps_table_options){.row_length = 3, .type = TIL_PS_INT32}, &table);
		for (size_t i = 0; i < 3 * counts[run]; i++) {
			ids[i / 3] = (counts[run] - i / 3) << 40;
			rows[i] = (int32_t)i + 1;
		}
		expect_success(job, start_rows(table, TIL_PS_PUSH, ids, counts[run], rows, NULL, NULL));
		expect_success(job, start_rows(table, TIL_PS_PUSH_PULL, ids, counts[run], rows, rows, NULL));
		for (size_t i = 0; i < 3 * counts[run]; i++)
			wrong += rows[i] != 2 * ((int32_t)i + 1);
		cr_expect_eq(wrong, 0, "%zu values of %zu rows are wrong", wrong, counts[run]);
	}
	sim_job_destroy(job);
	free(ids);
	free(rows);
}

/* In float32, (1e8 + 1) - 1e8 is 0 and (1e8 - 1e8) + 1 is 1. */
static float sum_in_arrival_order(uint32_t flags, bool sparse)
{
	static const float values[] = {1e8f, 1, -1e8f};
	static const uint32_t arrival[] = {0, 2, 1};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 3, .servers = 1});
	struct til_ps_table_options options = {.length = !sparse, .row_length = sparse, .flags = flags};
	struct til_ps_request *requests[3];
	struct til_ps_table *tables[3];
	const uint64_t id = 9;
	float results[3];

	sim_job_open_table(job, &options, tables);
	for (int i = 0; i < 3; i++) {
		uint32_t rank = arrival[i];

		requests[i] =
		        sparse ? start_rows(tables[rank], TIL_PS_PUSH_PULL, &id, 1, &values[rank], &results[i], NULL)
		               : start_dense(tables[rank], TIL_PS_PUSH_PULL, &values[rank], &results[i], NULL);
		sim_run_for(job->sim, SIM_MS);
	}
	for (int i = 0; i < 3; i++)
		expect_success(job, requests[i]);
	sim_job_destroy(job);
	return results[0];
}

Test(tables, a_deterministic_table_sums_in_rank_order_and_another_in_arrival_order)
{
	for (int sparse = 0; sparse < 2; sparse++) {
		cr_expect_eq(sum_in_arrival_order(TIL_PS_DETERMINISTIC, sparse), 0, "sparse: %d", sparse);
		cr_expect_eq(sum_in_arrival_order(0, sparse), 1, "sparse: %d", sparse);
	}
}

Test(tables, sixteen_bit_values_add_up_in_float32_state)
{
	enum {
		LENGTH = 70001
	};
	struct sim_job_options options = {.workers = 2, .servers = 2, .sim.faults = ROUGH_NETWORK};
	struct sim_job *job = sim_job_create(&options);
	struct til_ps_table_options table = {.length = LENGTH, .type = TIL_PS_BFLOAT16, .initial_mean = 1024};
	uint16_t *ones = calloc(LENGTH, 2), *results[] = {calloc(LENGTH, 2), calloc(LENGTH, 2)};
	struct til_ps_table *tables[2];
	size_t wrong = 0;

	sim_job_open_table(job, &table, tables);
	for (size_t i = 0; i < LENGTH; i++)
		ps_narrow(&ones[i], &(float){1}, 1, TIL_PS_BFLOAT16);
	/* Near 1024 a bfloat16 moves in steps of 8, so a state of that type would never change. */
	for (int round = 0; round < 4; round++) {
		struct til_ps_request *first = start_dense(tables[0], TIL_PS_PUSH_PULL, ones, results[0], NULL);

		expect_success(job, start_dense(tables[1], TIL_PS_PUSH_PULL, ones, results[1], NULL));
		expect_success(job, first);
	}
	for (size_t i = 0; i < (size_t)2 * LENGTH; i++) {
		float value;

		ps_widen(&value, &results[i % 2][i / 2], 1, TIL_PS_BFLOAT16);
		wrong += value != 1032;
	}
	cr_expect_eq(wrong, 0);
	sim_job_destroy(job);
	free(ones);
	free(results[0]);
	free(results[1]);
}

Test(tables, row_wise_adagrad_gets_whole_rows_although_packets_split_them)
{
	enum {
		ROW = 300,
		ROWS = 200,
		LENGTH = ROW * ROWS
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2});
	float *values = calloc(LENGTH, sizeof(float));

	for (int mode = TIL_PS_SYNC; mode <= TIL_PS_ASYNC; mode++) {
		struct til_ps_table_options options = {.length = LENGTH, .row_length = ROW, .consistency = mode};
		struct til_ps_table *table;
		size_t wrong = 0;

		options.optimizer = til_ps_optimizer_defaults(TIL_PS_ROWWISE_ADAGRAD, 1);
		sim_job_open_table(job, &options, &table);
		/* One element in each row: its mean square is g^2 / ROW, so the step is -sqrt(ROW). */
		for (size_t i = 0; i < LENGTH; i++)
			values[i] = i % ROW == i / ROW ? 3 : 0;
		expect_success(job, start_dense(table, TIL_PS_PUSH_PULL, values, values, NULL));
		for (size_t i = 0; i < LENGTH; i++)
			wrong += fabsf(values[i] - (i % ROW == i / ROW ? -sqrtf(ROW) : 0)) > 1e-3f;
		cr_expect_eq(wrong, 0, "mode %d", mode);
	}
	sim_job_destroy(job);
	free(values);
}

Test(tables, a_new_learning_rate_applies_from_the_next_push)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2});
	struct til_ps_table_options options = {.length = 1, .optimizer = til_ps_optimizer_defaults(TIL_PS_SGD, 1)};
	struct til_ps_request *first, *change = new_request(job, 0);
	struct til_ps_table *table;
	float gradient = 8, weight;

	sim_job_open_table(job, &options, &table);
	first = start_dense(table, TIL_PS_PUSH, &gradient, NULL, NULL);
	sim_job_submit(change, ps_prepare_rate(change, table, 0.25), NULL);
	expect_success(job, start_dense(table, TIL_PS_PUSH_PULL, &gradient, &weight, NULL));
	expect_success(job, first);
	expect_success(job, change);
	cr_expect_eq(weight, -10);
	sim_job_destroy(job);
}

Test(tables, a_non_finite_gradient_is_refused_before_it_is_sent)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	struct til_ps_request *request = new_request(job, 0);
	float values[] = {1, 2, NAN};
	struct til_ps_table *table;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 3, .flags = TIL_PS_CHECK_FINITE}, &table);
	cr_expect_eq(ps_prepare_dense(request, table, TIL_PS_PUSH, values, NULL), -EDOM);
	cr_expect(strstr(til_last_error(), "element 2"), "%s", til_last_error());
	ps_request_discard(request);
	expect_success(job, start_dense(table, TIL_PS_PULL, NULL, values, NULL));
	cr_expect_eq(values[0], 0);
	sim_job_destroy(job);
}

Test(tables, finite_rows_whose_sum_overflows_are_refused_too)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	struct til_ps_request *request = new_request(job, 0);
	struct til_ps_table *table;

	sim_job_open_table(job, &(struct til_ps_table_options){.row_length = 1, .flags = TIL_PS_CHECK_FINITE}, &table);
	cr_expect_eq(ps_prepare_rows(request, table, TIL_PS_PUSH, (uint64_t[]){7, 7}, 2, (float[]){3e38f, 3e38f}, NULL),
	             -EDOM);
	cr_expect(strstr(til_last_error(), "id 7"), "%s", til_last_error());
	sim_job_destroy(job);
}

Test(tables, a_full_table_fails_the_request_and_keeps_serving_its_rows)
{
	enum {
		COUNT = 200000
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2});
	uint64_t *ids = calloc(COUNT, sizeof(*ids));
	float *rows = calloc(COUNT, 4 * sizeof(*rows));

	for (size_t i = 0; i < COUNT; i++)
		ids[i] = i;
	for (int mode = TIL_PS_SYNC; mode <= TIL_PS_STALE; mode++) {
		struct til_ps_table_options options = {.row_length = 4, .consistency = mode, .memory_limit = 1 << 20};
		struct til_ps_table *table;
		float row[4] = {1, 2, 3, 4};

		sim_job_open_table(job, &options, &table);
		expect_success(job, start_rows(table, TIL_PS_PUSH, ids, 1, row, NULL, NULL));
		expect_failure(job, start_rows(table, TIL_PS_PUSH, ids, COUNT, rows, NULL, NULL), -ENOSPC, "limit");
		expect_failure(job, start_rows(table, TIL_PS_PULL, ids, COUNT, NULL, rows, NULL), -ENOSPC, "limit");
		memset(rows, 0, (size_t)COUNT * 4 * sizeof(*rows));
		expect_success(job, start_rows(table, TIL_PS_PUSH_PULL, ids, 1, row, row, NULL));
		cr_expect_eq(row[3], 8, "mode %d", mode);
	}
	sim_job_destroy(job);
	free(ids);
	free(rows);
}

Test(tables, an_evicting_table_takes_new_rows_for_ever_and_keeps_those_in_use)
{
	enum {
		BATCH = 500,
		BATCHES = 200,
		ROW = 4
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2});
	static float ones[BATCH * ROW], rows[BATCH * ROW];
	uint64_t ids[BATCH] = {0}; /* The first is in every request, and the others are always new. */

	for (size_t i = 0; i < COUNT_OF(ones); i++)
		ones[i] = 1;
	for (int mode = TIL_PS_SYNC; mode <= TIL_PS_STALE; mode++) {
		struct til_ps_table_options options = {.row_length = ROW, .consistency = mode, .initial_mean = 10};
		struct til_ps_table *table;
		size_t wrong = 0;

		options.memory_limit = 1 << 20;
		options.flags = TIL_PS_EVICT;
		sim_job_open_table(job, &options, &table);
		for (size_t batch = 0; batch < BATCHES; batch++) {
			for (size_t i = 1; i < BATCH; i++)
				ids[i] = batch * BATCH + i;
			expect_success(job, start_rows(table, TIL_PS_PUSH_PULL, ids, BATCH, ones, rows, NULL));
			for (size_t i = ROW; i < COUNT_OF(rows); i++)
				wrong += rows[i] != 11;
		}
		cr_expect_eq(wrong, 0, "mode %d: a new row inherits nothing from the one it replaces", mode);
		expect_success(job, start_rows(table, TIL_PS_PULL, (uint64_t[]){0, 1}, 2, NULL, rows, NULL));
		cr_expect_eq(rows[0], 10 + BATCHES, "mode %d: the row in use has every push", mode);
		cr_expect_eq(rows[ROW], 10, "mode %d: the oldest row starts again", mode);
	}
	sim_job_destroy(job);
}

Test(tables, a_round_that_overflows_the_switch_answers_while_pushes_still_arrive)
{
	struct sim_round_result round = sim_ps_round(1024, 2);

	cr_expect_eq(round.wrong, 0);
	cr_expect_leq(round.round_ns, round.bound_ns * 5 / 4, "%.2f times the bound, in simulated time",
	              (double)round.round_ns / (double)round.bound_ns);
}

Test(tables, a_deep_pipeline_of_small_requests_travels_in_bundles_and_in_order)
{
	enum {
		REQUESTS = 600
	};
	static struct til_ps_request *requests[REQUESTS];
	static int32_t ones[100], results[REQUESTS][100];

	for (size_t i = 0; i < COUNT_OF(ones); i++)
		ones[i] = 1;
	SIM_FOR_EACH_SEED(seed, 12)
	{
		struct sim_job_options options = {.workers = 1, .servers = 1, .credits = seed % 2 ? 4 : 0};
		struct til_ps_table_options table = {.length = 3, .type = TIL_PS_INT32, .consistency = TIL_PS_ASYNC};
		struct til_ps_table *small, *large;
		struct sim_job *job;
		uint64_t frames;

		options.sim = (struct sim_options){seed, .faults = ROUGH_NETWORK, .port.mtu = seed % 3 ? 4200 : 400};
		job = sim_job_create(&options);
		sim_job_open_table(job, &table, &small);
		table.length = COUNT_OF(ones);
		sim_job_open_table(job, &table, &large);
		for (int i = 0; i < REQUESTS; i++)
			requests[i] = start_dense(i % 50 ? small : large, TIL_PS_PUSH_PULL, ones, results[i], NULL);
		for (int i = 0; i < REQUESTS; i++) {
			expect_success(job, requests[i]);
			cr_assert_geq(results[i][2], i % 50 ? i - i / 50 : i / 50 + 1, "request %d overtook another",
			              i);
		}
		cr_assert_eq(results[REQUESTS - 1][2], REQUESTS - REQUESTS / 50);
		frames = sim_port_stats(job->workers[0]->node, 0)->tx_frames;
		cr_assert(seed % 3 == 0 || frames < REQUESTS / 2, "%u frames", (unsigned)frames);
		sim_job_destroy(job);
	}
}

Test(tables, an_urgent_request_overtakes_a_bulk_one)
{
	enum {
		LENGTH = 4 << 20
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	float *large = calloc(LENGTH, sizeof(float)), small = 1;
	struct til_ps_table *bulk_table, *small_table;
	struct til_ps_request *bulk, *behind;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = LENGTH}, &bulk_table);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1, .consistency = TIL_PS_ASYNC}, &small_table);
	bulk = start_dense(bulk_table, TIL_PS_PUSH, large, NULL, NULL);
	behind = start_dense(small_table, TIL_PS_PUSH, &small, NULL, NULL);
	sim_run_for(job->sim, 100 * SIM_US);
	expect_success(job, start_dense(small_table, TIL_PS_PULL, NULL, &small, &(struct til_ps_how){.priority = 1}));
	cr_expect_eq(small, 0, "the push behind the bulk one keeps its place");
	cr_expect_not(ps_request_has_ended(bulk));
	expect_success(job, behind);
	expect_success(job, bulk);
	sim_job_destroy(job);
	free(large);
}
