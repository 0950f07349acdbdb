/*
 * A death at each frame of a small job, from the opening of its tables to its end. Every server is the primary of some
 * shards and the backup of others, so killing each in turn kills both copies of every shard.
 *
 * A seed stands for one frame and one victim, and seeds in a row lie far apart. With a large SIM_RUNS all are tried.
 */
#include "faults.h"

/* A prime, so that multiples of it visit every case once. */
#define STRIDE 1000003

/* What is under way meanwhile. */
enum move {
	NO_MOVE,
	SERVER_JOINS,
	SERVER_DRAINS
};

struct death {
	uint64_t frame;
	uint32_t victim; /* 0 for the scheduler, and then the servers by rank. */
	bool is_silent;
};

static void die_at_frame(struct trial *trial)
{
	const struct death *death = trial->context;
	struct sim_process *victim = death->victim ? trial->job->servers[death->victim - 1] : trial->job->scheduler;

	if (trial->frames != death->frame || !victim)
		return;
	kill_process(trial, victim, death->is_silent);
	if (!death->victim)
		restart_scheduler(trial, 50 * SIM_MS);
}

/* Returns how many frames the job had. */
static uint64_t run_with(const struct trial_options *options, enum move move, const struct outcome *expected,
                         struct death death)
{
	struct trial *trial = trial_create(options);
	uint64_t frames;

	trial->on_frame = die_at_frame;
	trial->context = &death;
	if (move == SERVER_JOINS)
		start_server(trial, options->job.servers, 0);
	if (move == SERVER_DRAINS)
		cr_assert_eq(drain_server(trial, 0), -EINPROGRESS);
	if (trial_run(trial))
		await_backups(trial);
	/* The checks' own frames are not the job's. */
	frames = trial->frames;
	trial->on_frame = NULL;
	trial_verify(trial);
	trial_expect_outcome(trial, expected);
	if (move == SERVER_DRAINS && !death.frame)
		cr_assert(trial->job->servers[0]->state == SIM_EXITED && !*trial->job->servers[0]->failure);
	if (move == SERVER_JOINS && !death.frame)
		cr_assert_lt(ps_shard_at(current_map(trial->job), (int)options->job.servers, 0), trial->shards);
	trial->frames = frames;
	trial->on_frame = death.frame > frames ? die_at_frame : NULL;
	trial_end(trial);
	frames = trial->frames;
	trial_destroy(trial);
	return frames;
}

static void die_at_every_frame(struct trial_options options, enum move move, uint64_t quick_runs)
{
	struct outcome expected = undisturbed_outcome(&options);
	uint32_t victims = 1 + options.job.servers + (move == SERVER_JOINS);
	uint64_t cases = victims * run_with(&options, move, &expected, (struct death){0});

	SIM_FOR_EACH_SEED(seed, til_min(quick_runs, cases))
	{
		uint64_t choice = seed * STRIDE % cases;
		uint32_t victim = (uint32_t)(choice % victims);

		if (seed <= cases)
			run_with(&options, move, &expected,
			         (struct death){1 + choice / victims, victim, victim && seed % 4 == 0});
	}
}

static void each_exercise(const char *prefix, uint32_t workers, uint32_t steps, uint64_t quick_runs)
{
	for (uint32_t set = exercises_named(prefix); set; set &= set - 1) {
		die_at_every_frame((struct trial_options){{workers, 2, .readers = 1,
		                                           .credits = credits_for(&exercises[__builtin_ctz(set)])},
		                                          set & -set,
		                                          steps},
		                   NO_MOVE, quick_runs);
	}
}

/* This one is small enough to try every case each time. */
Test(every_frame, a_push_pull_is_applied_once)
{
	die_at_every_frame((struct trial_options){{1, 2}, exercises_named("counts, sparse, stale"), 1}, NO_MOVE,
	                   UINT64_MAX);
}

Test(every_frame, integer_sums_are_exact_in_every_mode)
{
	each_exercise("counts", 2, 4, 20);
}

Test(every_frame, a_push_pull_in_place_is_resumed_after_its_first_chunks_were_answered)
{
	each_exercise("large", 1, 1, 30);
}

Test(every_frame, pipelined_small_pushes_are_applied_once)
{
	each_exercise("small", 2, 4, 30);
}

Test(every_frame, deterministic_rounds_match_an_undisturbed_job)
{
	each_exercise("rounds", 3, 3, 20);
}

Test(every_frame, sets_rates_deletion_expiry_admission_and_refusals_match_an_undisturbed_job)
{
	each_exercise("mixed", 1, 8, 20);
}

Test(every_frame, an_evicting_table_repeats_no_push)
{
	each_exercise("eviction", 1, 8, 30);
}

Test(every_frame, collectives_match_an_undisturbed_job)
{
	each_exercise("collectives", 3, 8, 60);
}

Test(every_frame, each_named_tensor_is_delivered_once)
{
	each_exercise("tensors", 2, 4, 40);
}

Test(every_frame, barriers_and_tables_that_come_and_go_while_new_backups_are_made)
{
	uint32_t set = exercises_named("barriers") | exercises_named("tables") | exercises_named("small, dense");

	die_at_every_frame((struct trial_options){{2, 3}, set, 6}, NO_MOVE, 80);
}

Test(every_frame, rounds_go_on_without_a_worker_that_leaves)
{
	uint32_t set = exercises_named("counts, dense, sync") | exercises_named("counts, sparse, stale");

	die_at_every_frame((struct trial_options){{2, 3, .credits = 4}, set, 4, .has_leaver = true}, NO_MOVE, 40);
}

/* The lanes rest now and then, so that they last through all the moves. */
static struct trial_options steady_work(uint32_t servers)
{
	uint32_t set = exercises_named("counts, sparse, sync") | exercises_named("counts, dense, stale") |
	               exercises_named("tensors");

	return (struct trial_options){{2, servers}, set, 8, .pace_ns = 20 * SIM_MS};
}

Test(every_frame, one_death_is_survived_while_a_server_joins)
{
	die_at_every_frame(steady_work(2), SERVER_JOINS, 40);
}

Test(every_frame, one_death_is_survived_while_a_server_is_drained)
{
	die_at_every_frame(steady_work(3), SERVER_DRAINS, 40);
}
