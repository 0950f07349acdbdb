/* Workers stopping at the same step, so that a checkpoint can be taken there. */
#include "requests.h"

static const float one = 1;

/* What a worker has told the scheduler, which ignores it because it has ordered no checkpoint. */
static struct reports {
	uint64_t held_step;
	uint64_t announced_rounds[2]; /* By table. */
	uint64_t reached_step;        /* Or TIL_NEVER. */
} reports[2];

static void overhear(void *context, struct sim_process *from, struct sim_process *to, const struct ps_message *message)
{
	struct reports *own = &reports[from != to->job->workers[0]];

	(void)context;
	if (message->type == PS_REACHED)
		own->reached_step = message->number;
	if (message->type != PS_HELD)
		return;
	own->held_step = message->number;
	for (size_t i = 0; i < message->bytes / sizeof(struct ps_round); i++)
		own->announced_rounds[ps_round_at(message->body, i).table] = ps_round_at(message->body, i).number;
}

static struct reports *said(struct sim_job *job, int rank)
{
	sim_control_flush(job->workers[rank]);
	return &reports[rank];
}

static struct sim_job *create_job(uint32_t workers)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = workers, .servers = 1});

	reports[0] = reports[1] = (struct reports){.reached_step = TIL_NEVER};
	job->tap = overhear;
	return job;
}

static struct til_ps_request *push(struct til_ps_table *table)
{
	return start_dense(table, TIL_PS_PUSH, &one, NULL, NULL);
}

static float value_on_shard(struct sim_job *job, uint32_t id)
{
	return *(const float *)ps_dense_values(ps_table_store(ps_shard_table(sim_job_shard(job, 0), id)));
}

Test(steps, a_worker_that_is_behind_catches_up_and_both_rest_between_two_steps)
{
	struct sim_job *job = create_job(2);
	struct ps_worker *ahead = job->workers[0]->worker, *behind = job->workers[1]->worker;
	struct til_ps_table *weights[2], *biases[2];
	struct til_ps_request *held[2];

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, weights);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, biases);
	ps_worker_step(ahead);
	ps_worker_step(behind);
	push(weights[0]);
	cr_assert_eq(ps_worker_hold(ahead), 2, "it has begun its second step");
	cr_assert_eq(ps_worker_hold(behind), 1);
	held[1] = push(weights[1]);
	expect_running(job, held[1]);

	ps_worker_advance_to(ahead, 2);
	ps_worker_advance_to(behind, 2);
	expect_success(job, held[1]);
	for (int rank = 0; rank < 2; rank++) {
		cr_expect_eq(said(job, rank)->reached_step, TIL_NEVER, "the step has another table to go");
		push(biases[rank]);
		ps_worker_step(job->workers[rank]->worker);
		held[rank] = push(weights[rank]);
	}
	expect_running(job, held[0]);
	cr_expect(said(job, 0)->reached_step == 2 && said(job, 1)->reached_step == 2);
	cr_expect(value_on_shard(job, 0) == 2 && value_on_shard(job, 1) == 2, "both tables stand at one round");
	cr_expect_not(ps_worker_may_step(ahead), "its position must last until the cut");

	ps_worker_release(ahead);
	ps_worker_release(behind);
	expect_success(job, held[0]);
	cr_expect_eq(value_on_shard(job, 0), 4);
	sim_job_destroy(job);
}

Test(steps, without_marked_steps_each_sync_push_is_one_and_a_pull_keeps_behind_a_held_push)
{
	struct sim_job *job = create_job(1);
	struct ps_worker *worker = job->workers[0]->worker;
	struct til_ps_request *pull;
	struct til_ps_table *table;
	float value;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &table);
	push(table);
	push(table);
	ps_worker_hold(worker);
	push(table);
	pull = start_dense(table, TIL_PS_PULL, NULL, &value, NULL);
	ps_worker_advance_to(worker, 0);
	expect_running(job, pull);
	cr_expect_eq(said(job, 0)->reached_step, 2);
	cr_expect_eq(value_on_shard(job, 0), 2);
	ps_worker_release(worker);
	expect_success(job, pull);
	cr_expect_eq(value, 3);
	sim_job_destroy(job);
}

/* Do as the scheduler does, for two workers and two tables: tell both what either has announced. */
static void relay(struct sim_job *job)
{
	for (int to = 0; to < 2; to++) {
		for (int from = 0; from < 2; from++)
			for (uint64_t id = 0; id < 2; id++)
				ps_worker_expect_round(job->workers[to]->worker,
				                       (struct ps_round){id, said(job, from)->announced_rounds[id]});
		said(job, to)->reached_step = TIL_NEVER;
		ps_worker_advance_to(job->workers[to]->worker,
		                     til_max(said(job, 0)->held_step, said(job, 1)->held_step));
	}
	sim_run_for(job->sim, SIM_MS);
}

/* Two workers that have made two rounds on each of two tables, and marked no step. */
static struct sim_job *two_tables(struct til_ps_table *a[2], struct til_ps_table *b[2])
{
	struct sim_job *job = create_job(2);

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, a);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, b);
	for (int i = 0; i < 4; i++) {
		push(a[i % 2]);
		push(b[i % 2]);
	}
	sim_run_for(job->sim, SIM_MS);
	return job;
}

static void expect_both_stopped(struct sim_job *job, float a, float b)
{
	cr_expect(said(job, 0)->reached_step != TIL_NEVER && said(job, 1)->reached_step != TIL_NEVER);
	cr_expect_eq(value_on_shard(job, 0), a);
	cr_expect_eq(value_on_shard(job, 1), b);
	sim_job_destroy(job);
}

Test(steps, workers_that_have_opened_rounds_on_different_tables_finish_both_and_no_more)
{
	struct til_ps_table *a[2], *b[2];
	struct sim_job *job = two_tables(a, b);

	push(a[0]);
	push(b[1]);
	for (int rank = 0; rank < 2; rank++) {
		ps_worker_hold(job->workers[rank]->worker);
		for (int i = 0; i < 2; i++) {
			push(a[rank]);
			push(b[rank]);
		}
	}
	relay(job);
	expect_both_stopped(job, 6, 6);
}

Test(steps, a_worker_that_must_make_a_held_push_before_the_one_it_owes_takes_the_others_along)
{
	struct til_ps_table *a[2], *b[2];
	struct sim_job *job = two_tables(a, b);

	push(b[0]);
	ps_worker_hold(job->workers[0]->worker);
	ps_worker_hold(job->workers[1]->worker);
	push(a[0]);
	struct til_ps_request *first = push(a[1]);

	relay(job);
	cr_expect_eq(said(job, 1)->announced_rounds[0], 2, "at first it waits, as another thread may push to b");
	sim_run_for(job->sim, 20 * SIM_MS);
	cr_expect_eq(said(job, 1)->announced_rounds[0], 3);
	relay(job);
	expect_success(job, first);
	cr_expect_eq(said(job, 1)->reached_step, TIL_NEVER);
	push(b[1]);
	sim_run_for(job->sim, SIM_MS);
	expect_both_stopped(job, 6, 6);
}

Test(steps, a_worker_that_owes_a_round_at_the_agreed_step_asks_for_one_step_more)
{
	struct til_ps_table *a[2], *b[2];
	struct sim_job *job = two_tables(a, b);

	push(b[0]);
	for (int rank = 0; rank < 2; rank++) {
		ps_worker_step(job->workers[rank]->worker);
		ps_worker_hold(job->workers[rank]->worker);
	}
	push(b[1]);
	relay(job);
	cr_expect_eq(said(job, 1)->held_step, 2);
	relay(job);
	for (int rank = 0; rank < 2; rank++) {
		cr_assert(ps_worker_may_step(job->workers[rank]->worker));
		ps_worker_step(job->workers[rank]->worker);
	}
	sim_run_for(job->sim, SIM_MS);
	expect_both_stopped(job, 4, 6);
}

Test(steps, a_worker_that_only_pulls_stops_at_once_whatever_step_the_others_are_at)
{
	struct sim_job *job = create_job(1);
	struct til_ps_table *table;
	float value;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &table);
	ps_worker_hold(job->workers[0]->worker);
	ps_worker_advance_to(job->workers[0]->worker, 500);
	expect_success(job, start_dense(table, TIL_PS_PULL, NULL, &value, NULL));
	cr_expect_eq(said(job, 0)->reached_step, 0);
	cr_expect_not(ps_worker_take_changed(job->workers[0]->worker));
	sim_job_destroy(job);
}

Test(steps, a_change_of_learning_rate_begins_no_step)
{
	struct sim_job *job = create_job(1);
	struct til_ps_table_options options = {.length = 1, .optimizer = til_ps_optimizer_defaults(TIL_PS_SGD, 1)};
	struct til_ps_request *change = new_request(job, 0);
	struct til_ps_table *table;

	sim_job_open_table(job, &options, &table);
	ps_worker_step(job->workers[0]->worker);
	expect_success(job, sim_job_submit(change, ps_prepare_rate(change, table, 0.5), NULL));
	cr_expect_eq(ps_worker_hold(job->workers[0]->worker), 1);
	sim_job_destroy(job);
}

Test(steps, the_first_marked_step_is_number_one_even_during_a_hold)
{
	struct sim_job *job = create_job(1);
	struct ps_worker *worker = job->workers[0]->worker;
	struct til_ps_table *table;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &table);
	expect_success(job, push(table));
	ps_worker_hold(worker);
	ps_worker_advance_to(worker, 2);
	ps_worker_step(worker);
	cr_expect_eq(ps_worker_steps(worker), 1);
	sim_job_destroy(job);
}

Test(steps, a_cut_in_the_first_step_waits_for_its_mark)
{
	struct sim_job *job = create_job(1);
	struct ps_worker *worker = job->workers[0]->worker;
	struct til_ps_table *weights, *biases;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &weights);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &biases);
	expect_success(job, push(weights));
	ps_worker_advance_to(worker, ps_worker_hold(worker));
	sim_run_for(job->sim, SIM_S);
	expect_success(job, push(biases));
	sim_run_for(job->sim, SIM_S);
	cr_expect_eq(said(job, 0)->reached_step, TIL_NEVER, "the step has no position yet");
	cr_assert(ps_worker_may_step(worker));
	ps_worker_step(worker);
	sim_run_for(job->sim, SIM_MS);
	cr_expect_eq(said(job, 0)->reached_step, 1);
	sim_job_destroy(job);
}

Test(steps, a_program_that_stops_after_one_round_is_saved_all_the_same)
{
	struct sim_job *job = create_job(1);
	struct ps_worker *worker = job->workers[0]->worker;
	struct til_ps_table *first, *second;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &first);
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &second);
	expect_success(job, push(first));
	ps_worker_advance_to(worker, ps_worker_hold(worker));
	sim_run_for(job->sim, 3 * SIM_S);
	cr_expect_eq(said(job, 0)->reached_step, 1);
	expect_running(job, push(second));
	sim_job_destroy(job);
}

Test(steps, a_sync_table_made_during_an_async_jobs_checkpoint_waits_for_the_cut)
{
	struct sim_job *job = create_job(1);
	struct ps_worker *worker = job->workers[0]->worker;
	struct til_ps_table *async, *sync;
	struct til_ps_request *held;

	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1, .consistency = TIL_PS_ASYNC}, &async);
	ps_worker_advance_to(worker, TIL_NEVER);
	expect_success(job, push(async));
	sim_job_open_table(job, &(struct til_ps_table_options){.length = 1}, &sync);
	held = push(sync);
	expect_running(job, held);
	ps_worker_release(worker);
	expect_success(job, held);
	sim_job_destroy(job);
}
