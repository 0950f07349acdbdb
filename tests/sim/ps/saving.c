/* Whether the shards may be saved after a member of a sync table has died. */
#include "requests.h"

static const float one = 1;
static const uint64_t id = 5;

static struct til_ps_request *push(struct til_ps_table *table, bool sparse)
{
	return sparse ? start_rows(table, TIL_PS_PUSH, &id, 1, &one, NULL, NULL)
	              : start_dense(table, TIL_PS_PUSH, &one, NULL, NULL);
}

Test(saving, a_worker_that_dies_before_its_first_push_prevents_no_checkpoint)
{
	for (int sparse = 0; sparse < 2; sparse++) {
		struct sim_job *job =
		        sim_job_create(&(struct sim_job_options){.workers = 2, .elastic = true, .servers = 2});
		struct til_ps_table *tables[2];
		struct til_ps_request *survivor;

		sim_job_open_table(job, &(struct til_ps_table_options){.length = !sparse, .row_length = sparse},
		                   tables);
		survivor = push(tables[0], sparse);
		expect_running(job, survivor);
		sim_job_remove_worker(job, 1, true);
		expect_failure(job, survivor, -EPIPE, "worker 1 has died");
		for (int shard = 0; shard < 2; shard++)
			cr_expect_eq(ps_shard_check_rounds(sim_job_shard(job, shard)), 0, "%s", til_last_error());
		sim_job_destroy(job);
	}
}

Test(saving, a_worker_that_dies_after_a_round_does_as_its_position_is_lost)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = 2, .elastic = true, .servers = 1});
	struct til_ps_table *tables[2];
	struct til_ps_request *first;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, tables);
	first = push(tables[0], false);
	expect_success(job, push(tables[1], false));
	expect_success(job, first);
	sim_job_remove_worker(job, 1, true);
	cr_expect_eq(ps_shard_check_rounds(sim_job_shard(job, 0)), -EPIPE);
	sim_job_destroy(job);
}
