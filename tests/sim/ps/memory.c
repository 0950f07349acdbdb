/* Memory that is kept, out of reach or short. */
#include "requests.h"

#include "worker/state.h"

Test(memory, a_large_push_of_one_repeated_id_leaves_no_large_buffer_behind)
{
	enum {
		IDS = 1 << 20
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	static uint64_t ids[IDS];
	static float rows[IDS];
	struct til_ps_request *spare;
	struct til_ps_table *table;

	sim_job_open_table(job, &(struct til_ps_table_options){.row_length = 1}, &table);
	expect_success(job, start_rows(table, TIL_PS_PUSH, ids, IDS, rows, NULL, NULL));
	spare = new_request(job, 0);
	cr_expect_eq(spare->scratch.capacity + spare->index.slots.capacity, 0, "only one row was staged");
	ps_request_discard(spare);
	sim_job_destroy(job);
}

Test(memory, ids_in_device_memory_are_refused)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	struct til_ps_request *request = new_request(job, 0);
	struct til_ps_table *table;
	uint64_t id = 7;
	float row;

	sim_job_open_table(job, &(struct til_ps_table_options){.row_length = 1}, &table);
	cr_assert_eq(ps_worker_add_device_memory(worker_of(table), &id, sizeof(id)), 0);
	cr_expect_eq(ps_prepare_rows(request, table, TIL_PS_PULL, &id, 1, NULL, &row), -EINVAL);
	cr_expect(strstr(til_last_error(), "device memory"), "%s", til_last_error());
	ps_request_discard(request);
	sim_job_destroy(job);
}

enum {
	LONG_ROW = 4096 /* Longer than a packet, so the shard needs a buffer to put it together. */
};

static bool memory_is_short;

/* The linker sends every call of realloc() here. */
void *__real_realloc(void *memory, size_t bytes);
void *__wrap_realloc(void *memory, size_t bytes);

void *__wrap_realloc(void *memory, size_t bytes)
{
	return memory_is_short && bytes >= LONG_ROW * sizeof(float) ? NULL : __real_realloc(memory, bytes);
}

static struct til_ps_request *start_long_row(struct til_ps_table *table, enum til_ps_operation operation)
{
	static const uint64_t id = 7;
	static float row[LONG_ROW];

	if (ps_spec_is_sparse(&table->spec))
		return start_rows(table, operation, &id, 1, row, row, NULL);
	return start_dense(table, operation, row, row, NULL);
}

Test(memory, a_bounded_staleness_push_that_the_server_has_no_memory_for_still_counts)
{
	for (uint64_t length = 0; length <= LONG_ROW; length += LONG_ROW) {
		struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .servers = 1});
		struct til_ps_table_options options = {
		        .length = length, .row_length = LONG_ROW, .consistency = TIL_PS_STALE};
		struct til_ps_table *tables[2];
		struct til_ps_request *push;

		options.optimizer = til_ps_optimizer_defaults(TIL_PS_ROWWISE_ADAGRAD, 1);
		sim_job_open_table(job, &options, tables);
		push = start_long_row(tables[0], TIL_PS_PUSH);
		memory_is_short = true;
		expect_failure(job, push, -ENOMEM, "the server is out of memory");
		memory_is_short = false;
		expect_success(job, start_long_row(tables[1], TIL_PS_PUSH));
		expect_success(job, start_long_row(tables[1], TIL_PS_PULL));
		sim_job_destroy(job);
	}
}

Test(memory, a_sync_push_that_the_server_has_no_memory_for_fails_the_job)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 1});
	struct til_ps_request *push;
	struct til_ps_table *table;

	sim_job_open_table(job, &(struct til_ps_table_options){.row_length = LONG_ROW}, &table);
	push = start_long_row(table, TIL_PS_PUSH);
	memory_is_short = true;
	expect_failure(job, push, -ECONNABORTED, "a round of table");
	sim_job_destroy(job);
}

Test(memory, a_push_pull_whose_rows_are_evicted_before_they_are_pulled_fails)
{
	enum {
		COUNT = 4000,
		FEW = 100
	};
	static uint64_t ids[COUNT];
	static float ones[COUNT], rows[COUNT];

	for (size_t i = 0; i < COUNT; i++) {
		ids[i] = i;
		ones[i] = 1;
	}
	for (int consistency = TIL_PS_SYNC; consistency <= TIL_PS_STALE; consistency++) {
		struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .servers = 2});
		struct til_ps_table_options options = {
		        .row_length = 1, .consistency = consistency, .flags = TIL_PS_EVICT, .memory_limit = 40000};
		struct til_ps_table *table;

		sim_job_open_table(job, &options, &table);
		expect_failure(job, start_rows(table, TIL_PS_PUSH_PULL, ids, COUNT, ones, rows, NULL), -ENOSPC,
		               "raise memory_limit, or push fewer ids");
		expect_success(job, start_rows(table, TIL_PS_PULL, ids, COUNT, NULL, rows, NULL));
		for (size_t at = 0; at < COUNT; at += FEW)
			expect_success(job, start_rows(table, TIL_PS_PUSH_PULL, ids + at, FEW, ones, rows + at, NULL));
		for (size_t i = 0; i < COUNT; i++)
			cr_assert_geq(rows[i], 1, "row %zu lacks its push, although its request fitted", i);
		sim_job_destroy(job);
	}
}
