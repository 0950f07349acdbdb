/* Pulls of a sync table by a worker that joined later. Every round adds 2 to every element, so a pull is uniform. */
#include "requests.h"

#include "store/reduce.h"
#include <stdlib.h>

enum {
	MEMBERS = 2,
	OBSERVER = MEMBERS,
	ROW_LENGTH = 16
};

struct training {
	struct sim_job *job;
	struct til_ps_table_options options;
	size_t length;
	uint64_t *ids;
	void *ones, *pulled;
	struct member {
		struct training *training;
		struct til_ps_table *table;
		uint32_t rounds;
	} members[MEMBERS];
	struct til_ps_table *observed;
	uint32_t last_round;
};

static struct til_ps_request *start(struct training *training, struct til_ps_table *table,
                                    enum til_ps_operation operation, const struct til_ps_how *how)
{
	if (training->options.length)
		return start_dense(table, operation, training->ones, training->pulled, how);
	return start_rows(table, operation, training->ids, training->length / ROW_LENGTH, training->ones,
	                  training->pulled, how);
}

static void push_again(void *context, int status)
{
	struct member *member = context;

	if (!status && member->rounds < member->training->last_round) {
		member->rounds++;
		start(member->training, member->table, TIL_PS_PUSH,
		      &(struct til_ps_how){.done = push_again, .context = member});
	}
}

static void train(struct training *training, struct sim_job_options job, struct til_ps_table_options options,
                  size_t length, uint32_t rounds)
{
	struct ps_table_spec spec;
	uint32_t id;

	job.workers = MEMBERS;
	job.spare_ranks = 1;
	options.length = options.row_length ? 0 : length;
	*training = (struct training){sim_job_create(&job),
	                              options,
	                              length,
	                              calloc(length, sizeof(uint64_t)),
	                              calloc(length, sizeof(float)),
	                              calloc(length, sizeof(float)),
	                              .last_round = rounds};
	for (size_t i = 0; i < length; i++) {
		training->ids[i] = i;
		ps_narrow((char *)training->ones + i * ps_type_size(options.type), &(float){1}, 1, options.type);
	}
	id = sim_job_add_table(training->job, &options, &spec);
	cr_assert(sim_job_start_worker(training->job, OBSERVER));
	cr_assert_eq(ps_worker_table(training->job->workers[OBSERVER]->worker, id, &spec, false, &training->observed),
	             0);
	for (uint32_t rank = 0; rank < MEMBERS; rank++) {
		struct member *member = &training->members[rank];

		member->training = training;
		cr_assert_eq(ps_worker_table(training->job->workers[rank]->worker, id, &spec, false, &member->table),
		             0);
		push_again(member, 0);
	}
}

static void end_training(struct training *training)
{
	sim_job_destroy(training->job);
	free(training->ids);
	free(training->ones);
	free(training->pulled);
}

static struct til_ps_request *start_pull(struct training *training)
{
	return start(training, training->observed, TIL_PS_PULL, NULL);
}

/* The round that the last pull shows, which must be the same in every element. */
static uint32_t pulled_round(const struct training *training)
{
	float *values = calloc(training->length, sizeof(float)), first;
	size_t same = 0;

	ps_widen(values, training->pulled, training->length, training->options.type);
	first = values[0];
	while (same < training->length && values[same] == first)
		same++;
	cr_assert_eq(same, training->length, "element 0 is %g but element %zu is %g", first, same, values[same]);
	free(values);
	return (uint32_t)first / MEMBERS;
}

Test(observers, every_pull_shows_one_round_that_is_no_older_than_the_pull)
{
	static const struct til_ps_table_options kinds[] = {
	        {0},
	        {.type = TIL_PS_FLOAT16},
	        {.row_length = ROW_LENGTH},
	        {.row_length = ROW_LENGTH, .type = TIL_PS_FLOAT16},
	};

	SIM_FOR_EACH_SEED(seed, 12)
	{
		struct sim_job_options job = {.servers = 1 + seed % 3, .credits = 4 << seed % 5, .sim.seed = seed};
		struct training training;
		uint32_t round = 0;

		if (seed > 8)
			job.sim.faults = ROUGH_NETWORK;
		train(&training, job, kinds[seed % COUNT_OF(kinds)], 70000, 24);
		while (round < training.last_round) {
			uint32_t begun = training.members[0].rounds;

			expect_success(training.job, start_pull(&training));
			round = pulled_round(&training);
			cr_assert_geq(round + 1, begun, "round %u had closed before the pull", begun - 1);
			sim_run_for(training.job->sim, sim_random(training.job->sim) % (40 * SIM_US));
		}
		end_training(&training);
	}
}

Test(observers, a_frozen_observer_holds_up_no_round_and_still_gets_one_round)
{
	for (uint32_t sparse = 0; sparse < 2; sparse++) {
		struct training training;
		struct til_ps_request *pull;

		train(&training, (struct sim_job_options){.servers = 1, .credits = 4},
		      (struct til_ps_table_options){.row_length = sparse * ROW_LENGTH}, 70000, 12);
		sim_run_for(training.job->sim, 300 * SIM_US);
		pull = start_pull(&training);
		sim_run_for(training.job->sim, 50 * SIM_US);
		cr_assert_not(ps_request_has_ended(pull));
		sim_freeze(training.job->workers[OBSERVER]->node, 100 * SIM_MS);
		sim_run_for(training.job->sim, 50 * SIM_MS);
		cr_expect_eq(ps_worker_running(training.job->workers[0]->worker), 0, "training has finished meanwhile");
		expect_success(training.job, pull);
		cr_expect_lt(pulled_round(&training), training.last_round);
		end_training(&training);
	}
}

static bool delay_observer_to_shard_1(void *context, struct sim_frame *frame)
{
	const struct sim_job *job = context;

	if (frame->from == job->workers[OBSERVER]->node && !memcmp(frame->data, sim_mac(job->servers[1]->node, 0), 6))
		frame->extra_delay_ns = 300 * SIM_US;
	return true;
}

/* Many rounds pass between the pull's arrivals at the two shards, so asking again for the latest would never end. */
Test(observers, a_pull_ends_while_rounds_outpace_it_and_when_they_stop_short_of_it)
{
	for (int stops = 0; stops < 2; stops++) {
		struct training training;
		struct til_ps_request *pull;

		train(&training, (struct sim_job_options){.servers = 2},
		      (struct til_ps_table_options){.row_length = ROW_LENGTH}, (size_t)16 * ROW_LENGTH, 2000);
		sim_set_filter(training.job->sim, delay_observer_to_shard_1, training.job);
		pull = start_pull(&training);
		sim_run_for(training.job->sim, 400 * SIM_US);
		if (stops)
			training.last_round = training.members[0].rounds + 2;
		expect_success(training.job, pull);
		if (stops)
			cr_expect_eq(pulled_round(&training), training.last_round);
		else
			cr_expect(pulled_round(&training) > 10 && training.members[0].rounds < training.last_round);
		end_training(&training);
	}
}

Test(observers, the_last_round_can_be_pulled_after_the_members_have_left)
{
	struct training training;

	train(&training, (struct sim_job_options){.servers = 2}, (struct til_ps_table_options){0}, 70000, 3);
	sim_run_for(training.job->sim, 10 * SIM_MS);
	expect_failure(training.job, start(&training, training.observed, TIL_PS_PUSH_PULL, NULL), -EPERM,
	               "cannot push");
	for (uint32_t rank = 0; rank < MEMBERS; rank++)
		sim_job_remove_worker(training.job, rank, false);
	expect_success(training.job, start_pull(&training));
	cr_expect_eq(pulled_round(&training), 3);
	end_training(&training);
}

Test(observers, a_round_that_a_death_left_half_applied_is_never_pulled)
{
	struct training training;
	struct til_ps_request *waiting;

	train(&training, (struct sim_job_options){.servers = 1}, (struct til_ps_table_options){0}, 1 << 20, 1);
	sim_run_for(training.job->sim, 200 * SIM_US);
	waiting = start_pull(&training);
	sim_run_for(training.job->sim, 100 * SIM_US);
	sim_job_remove_worker(training.job, 1, true);
	expect_failure(training.job, waiting, -EPIPE, "worker 1 has died");
	expect_failure(training.job, start_pull(&training), -EPIPE, "worker 1 has died");
	end_training(&training);
}
