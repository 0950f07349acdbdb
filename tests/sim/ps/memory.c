/* Memory that is kept, out of reach or short. */
#include "requests.h"

#include "worker/state.h"

Test(memory, a_large_push_of_one_repeated_id_leaves_no_large_buffer_behind)
{
	enum {
		IDS = 1 << 20
	};
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .shards = 1});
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
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 1, .shards = 1});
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
