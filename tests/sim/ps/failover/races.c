/* Messages that overtake each other in ways that the seeded runs seldom find. */
#include "scene.h"

#include "server/replica/replica.h"
#include <stdlib.h>

#define DELAY_NS (50 * SIM_MS)

struct late_server {
	struct sim_process *server;
	uint32_t epoch;
};

static void delay_each_map(struct trial *trial)
{
	struct late_server *late = trial->context;
	const struct ps_partition_map *map = current_map(trial->job);

	for (uint32_t index = 0; index < map->count; index++)
		trial_assert(trial, map->shards[index].backup_state == PS_BACKUP_CURRENT, "shard %u has one copy",
		             index);
	if (map->epoch != late->epoch && !trial->action_count)
		cut_path(trial, trial->job->scheduler, late->server, DELAY_NS);
	late->epoch = map->epoch;
}

Test(races, a_drain_costs_no_backup_whichever_server_hears_each_map_last)
{
	for (uint32_t rank = 0; rank < 3; rank++) {
		struct trial *trial = trial_create(
		        &(struct trial_options){{2, 3}, exercises_named("small, sparse"), 150, .pace_ns = 10 * SIM_MS});
		struct late_server late = {trial->job->servers[rank]};

		trial->on_frame = delay_each_map;
		trial->context = &late;
		cr_assert_eq(drain_server(trial, 0), -EINPROGRESS);
		trial_run(trial);
		cr_expect_eq(trial->job->servers[0]->state, SIM_EXITED, "the work outlasts the drain");
		cr_expect_lt(sim_now(trial->job->sim), 3 * SIM_S, "nothing has waited for a report");
		trial_verify(trial);
		trial->on_frame = NULL;
		trial_end(trial);
		trial_destroy(trial);
	}
}

static bool has_failed_over(void *context)
{
	const struct scene *scene = context;

	return scene->job->servers[current_map(scene->job)->shards[scene->shard].primary.host] != scene->primary;
}

/* Only worker 0 hears of a failover, and hangs up. For a while the old primary and its backup go on for worker 1. */
static void let_one_worker_move_on(struct scene *scene)
{
	struct sim_process *scheduler = scene->job->scheduler;

	cut_path(scene->trial, scene->primary, scheduler, 3 * SIM_S);
	cut_path(scene->trial, scheduler, scene->primary, 3 * SIM_S);
	cr_assert(sim_run_until(scene->job->sim, has_failed_over, scene, 2 * SIM_S));
	cut_path(scene->trial, scheduler, scene->backup, DELAY_NS);
	cut_path(scene->trial, scheduler, scene->job->workers[1], DELAY_NS);
	sim_run_for(scene->job->sim, SIM_MS);
}

Test(races, a_worker_that_hangs_up_before_a_round_fails_still_gets_the_error)
{
	enum {
		COUNT = 2000
	};
	static uint64_t ids[COUNT];
	static float rows[COUNT * 8];
	struct scene scene = set_scene(2, 1, NULL);

	sim_job_open_table(scene.job, &(struct til_ps_table_options){.row_length = 8, .memory_limit = 120000},
	                   scene.tables);
	for (uint64_t id = 0, count = 0; count < COUNT; id++)
		if (ps_shard_of_id(id, scene.trial->shards) == scene.shard)
			ids[count++] = id;

	struct til_ps_request *first = start_rows(scene.tables[0], TIL_PS_PUSH, ids, COUNT, rows, NULL, NULL);

	let_one_worker_move_on(&scene);
	cr_assert_eq(sim_job_wait(scene.job, start_rows(scene.tables[1], TIL_PS_PUSH, ids, 1, rows, NULL, NULL),
	                          DELAY_NS / 2),
	             -ENOSPC);
	cr_expect_eq(sim_job_wait(scene.job, first, TIME_LIMIT), -ENOSPC);
	end_scene(&scene);
}

enum {
	SUM_LENGTH = 40000 /* It has a share on every shard. */
};

static struct til_ps_request *start_sum(const struct scene *scene, uint32_t rank, int32_t *values)
{
	for (size_t at = 0; at < SUM_LENGTH; at++)
		values[at] = 1 << rank;
	return start_collective(
	        scene->job, rank, NULL,
	        (struct ps_collective_arguments){PS_ALLREDUCE, values, values, SUM_LENGTH, TIL_PS_INT32}, NULL);
}

static void expect_sum(const struct scene *scene, struct til_ps_request *request, const int32_t *values)
{
	expect_success(scene->job, request);
	for (size_t at = 0; at < SUM_LENGTH; at++)
		if (values[at] != 3)
			cr_assert_fail("the sum at %zu is %d", at, values[at]);
}

Test(races, a_worker_that_hangs_up_before_a_collective_closes_still_gets_the_result)
{
	static int32_t values[2][SUM_LENGTH];
	struct scene scene = set_scene(2, 1, NULL);

	/* The first sets the group up. */
	for (int turn = 0; turn < 2; turn++) {
		struct til_ps_request *first = start_sum(&scene, 0, values[0]);

		if (turn)
			let_one_worker_move_on(&scene);
		expect_sum(&scene, start_sum(&scene, 1, values[1]), values[1]);
		expect_sum(&scene, first, values[0]);
	}
	end_scene(&scene);
}

static size_t count_kept_answers(const struct ps_shard *shard)
{
	size_t count = 0;

	for (uint32_t rank = 0; shard && rank < shard->options.worker_count; rank++) {
		const struct ps_buffer *buffer = &shard->replica->progress[rank];
		struct ps_progress *const *slots = buffer->data;

		for (size_t slot = 0; slot < buffer->capacity / sizeof(struct ps_progress *); slot++)
			count += slots[slot] && slots[slot]->kept;
	}
	return count;
}

Test(races, no_copy_keeps_a_result_that_arrived_while_its_connection_was_busy)
{
	enum {
		SUMS = 40
	};
	static int32_t values[2 * SUMS][SUM_LENGTH];
	struct scene scene = set_scene(2, 1, NULL);
	struct til_ps_request *requests[2 * SUMS];

	for (uint32_t index = 0; index < 2 * SUMS; index++)
		requests[index] = start_sum(&scene, index % 2, values[index]);
	for (uint32_t index = 0; index < 2 * SUMS; index++)
		expect_sum(&scene, requests[index], values[index]);
	sim_run_for(scene.job->sim, SIM_S);
	for (uint32_t shard = 0; shard < scene.trial->shards; shard++)
		cr_expect_eq(count_kept_answers(copy_on(scene.primary, shard)) +
		                     count_kept_answers(copy_on(scene.backup, shard)),
		             0);
	end_scene(&scene);
}

static bool is_no_forget(void *context, struct sim_frame *frame)
{
	const uint8_t *payload = frame->bth + 12;

	(void)context;
	return !frame->bth || payload + 2 > frame->data + frame->length || payload[0] != PS_MAGIC ||
	       payload[1] != PS_OP_FORGET;
}

static void send_word(const struct scene *scene, const char *word)
{
	struct til_ps_request *request = new_request(scene->job, 0);

	expect_success(scene->job,
	               sim_job_submit(request, ps_prepare_put(request, 1, "word", word, strlen(word) + 1), NULL));
}

static struct til_ps_request *receive_word(const struct scene *scene, struct til_ps_part *word, int priority)
{
	struct til_ps_request *request = new_request(scene->job, 1);

	return sim_job_submit(request, ps_prepare_take(request, 0, "word", &word->data, &word->bytes),
	                      &(struct til_ps_how){.priority = priority});
}

/* The urgent receive has the subrequest of the first, whose release comes after it. */
Test(races, a_late_release_does_not_discard_a_newer_answer)
{
	for (uint32_t victim = 0; victim < 2; victim++) {
		struct scene scene = set_scene(2, 1, NULL);
		struct til_ps_part words[2];

		send_word(&scene, "first");
		send_word(&scene, "second");
		sim_set_filter(scene.job->sim, is_no_forget, NULL);
		expect_success(scene.job, receive_word(&scene, &words[0], 0));
		cut_path(scene.trial, NULL, scene.job->workers[1], 600 * SIM_MS);

		struct til_ps_request *urgent = receive_word(&scene, &words[1], 1);

		sim_run_for(scene.job->sim, SIM_MS);
		sim_set_filter(scene.job->sim, NULL, NULL);
		sim_run_for(scene.job->sim, 500 * SIM_MS);
		kill_process(scene.trial, scene.job->servers[victim], false);
		expect_success(scene.job, urgent);
		cr_expect_str_eq(words[1].data, "second");
		end_scene(&scene);
		free(words[0].data);
		free(words[1].data);
	}
}

static void kill_primary_in_mid_round(struct trial *trial)
{
	const struct ps_partition *shard = current_map(trial->job)->shards;
	const struct ps_table *table = ps_shard_table(copy_on(trial->job->servers[shard->backup.host], 0), 0);

	if (!table || !table->updating || !table->slowest)
		return;
	kill_process(trial, trial->job->servers[shard->primary.host], false);
	trial->on_frame = NULL;
}

/* Only a few frames of a round have this effect, so a sample would miss it. On slow links the rest has yet to leave. */
Test(races, a_backup_that_has_applied_part_of_a_round_applies_only_the_rest)
{
	uint32_t set = (exercises_named("rounds") & ~exercises_named("rounds, sparse, admitted")) |
	               exercises_named("counts, dense, sync");

	for (; set; set &= set - 1) {
		const struct exercise *exercise = &exercises[__builtin_ctz(set)];
		struct trial_options options = {
		        {3, 2, .credits = credits_for(exercise), .sim.port.bits_per_second = SIM_GBIT}, set & -set, 3};
		struct outcome expected = undisturbed_outcome(&options);
		struct trial *trial = trial_create(&options);

		trial->on_frame = kill_primary_in_mid_round;
		trial_run(trial);
		cr_assert_null(trial->on_frame, "%s: no backup was in mid-round", exercise->name);
		trial_verify(trial);
		trial_expect_outcome(trial, &expected);
		trial_end(trial);
		trial_destroy(trial);
	}
}
