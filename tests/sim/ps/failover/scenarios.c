/* Single faults at chosen moments, on a table that lies in one shard. */
#include "scene.h"

#include "server/replica/replica.h"
#include <stdlib.h>

static const int64_t one = 1;

static struct til_ps_request *push(const struct scene *scene, int rank)
{
	return start_dense(scene->tables[rank], TIL_PS_PUSH, &one, NULL, NULL);
}

static struct til_ps_request *pull(const struct scene *scene, int rank, int64_t *value)
{
	return start_dense(scene->tables[rank], TIL_PS_PULL, NULL, value, NULL);
}

static int64_t pulled(const struct scene *scene)
{
	int64_t value;

	expect_success(scene->job, pull(scene, 0, &value));
	return value;
}

static int64_t value_on(const struct scene *scene, const struct sim_process *server)
{
	return *(const int64_t *)ps_dense_values(ps_table_store(ps_shard_table(copy_on(server, scene->shard), 0)));
}

/* Neither the old primary nor worker 1 hears of the failover until 4 s have passed. */
Test(fencing, a_primary_that_comes_back_takes_no_push_and_gives_no_stale_answer)
{
	for (int is_paused = 0; is_paused < 2; is_paused++) {
		struct scene scene = set_scene(3, 1, NULL);
		struct sim_job *job = scene.job;
		int64_t seen = -1;

		expect_success(job, push(&scene, 1));
		cut_path(scene.trial, job->scheduler, job->workers[1], 4 * SIM_S);
		cut_path(scene.trial, job->scheduler, scene.primary, 4 * SIM_S);
		if (is_paused)
			pause_process(scene.trial, scene.primary, 2 * SIM_S);
		else
			cut_path(scene.trial, scene.primary, NULL, 2 * SIM_S);
		expect_success(job, push(&scene, 0));
		cr_assert_not(ps_shard_is_backup(copy_on(scene.backup, scene.shard)), "the backup has taken over");
		expect_success(job, push(&scene, 0));
		sim_run_for(job->sim, SIM_S);

		int64_t before = value_on(&scene, scene.primary);
		struct til_ps_request *late_pull = pull(&scene, 1, &seen), *late_push = push(&scene, 1);

		sim_run_for(job->sim, SIM_S);
		cr_assert_eq(value_on(&scene, scene.primary), before + 1, "the requests did reach the old primary");
		expect_running(job, late_pull);
		expect_running(job, late_push);
		cr_expect_eq(pulled(&scene), 3);

		expect_success(job, late_pull);
		expect_success(job, late_push);
		cr_expect_geq(seen, 3);
		cr_expect_eq(pulled(&scene), 4);
		sim_run_for(job->sim, SIM_S);
		cr_expect(scene.primary->state == SIM_EXITED && strstr(scene.primary->failure, "failover-timeout"),
		          "%s", scene.primary->failure);
		end_scene(&scene);
	}
}

/* The old primary is cut off from the scheduler alone, so it keeps renewing its lease until the backup takes over. */
Test(fencing, no_pull_under_the_old_lease_misses_a_push_that_the_new_primary_has_answered)
{
	struct scene scene = set_scene(3, 1, NULL);
	struct sim_job *job = scene.job;
	struct til_ps_request *pushing = NULL, *pulling = NULL;
	int64_t answered = 0, answered_before_pull = 0, seen = 0;

	cut_path(scene.trial, scene.primary, job->scheduler, 2 * SIM_S);
	cut_path(scene.trial, job->scheduler, scene.primary, 2 * SIM_S);
	cut_path(scene.trial, job->scheduler, job->workers[1], 2 * SIM_S);
	for (int turn = 0; turn < 5000; turn++) {
		if (pushing && ps_request_has_ended(pushing)) {
			expect_success(job, pushing);
			answered++;
			pushing = NULL;
		}
		if (pulling && ps_request_has_ended(pulling)) {
			expect_success(job, pulling);
			cr_assert_geq(seen, answered_before_pull, "a stale answer in turn %d", turn);
			pulling = NULL;
		}
		if (!pulling) {
			answered_before_pull = answered;
			pulling = pull(&scene, 1, &seen);
		}
		pushing = pushing ? pushing : push(&scene, 0);
		sim_run_for(job->sim, SIM_MS / 2);
	}
	expect_success(job, pushing);
	expect_success(job, pulling);
	cr_expect_eq(value_on(&scene, scene.backup), answered + 1);
	cr_expect_eq(scene.primary->state, SIM_EXITED);
	end_scene(&scene);
}

Test(scenarios, a_paused_backup_bounds_the_log)
{
	enum {
		SHARD_BYTES = 1 << 19,
		LENGTH = SHARD_BYTES / sizeof(int64_t) * 4,
		PUSHES = 3 * PS_LOG_FULL_BYTES / SHARD_BYTES,
		IN_FLIGHT_BYTES = 2 << 20
	};
	struct scene scene = set_scene(2, LENGTH, (const char *[]){"failover-timeout", "20s", NULL});
	const struct ps_replica_stats *stats = ps_shard_replica_stats(copy_on(scene.primary, scene.shard));
	int64_t *values = malloc(LENGTH * sizeof(*values));
	struct til_ps_request *pushes[PUSHES];

	for (size_t at = 0; at < LENGTH; at++)
		values[at] = 1;
	pause_process(scene.trial, scene.backup, 2 * SIM_S);
	for (int i = 0; i < PUSHES; i++)
		pushes[i] = start_dense(scene.tables[i % 2], TIL_PS_PUSH, values, NULL, NULL);
	sim_run_for(scene.job->sim, SIM_S);
	cr_expect(stats->lag_bytes >= PS_LOG_FULL_BYTES && stats->lag_bytes <= PS_LOG_FULL_BYTES + IN_FLIGHT_BYTES,
	          "the log has %lu bytes", (unsigned long)stats->lag_bytes);
	for (int i = 0; i < PUSHES; i++)
		expect_success(scene.job, pushes[i]);
	cr_expect(value_on(&scene, scene.primary) == PUSHES && value_on(&scene, scene.backup) == PUSHES);
	end_scene(&scene);
	free(values);
}

static bool has_begun_copying(void *context)
{
	const struct ps_shard *shard = context;

	return shard->log && shard->log->confirmed && shard->replica->stage == PS_LOG_COPYING;
}

Test(scenarios, a_slow_new_backup_holds_back_bulk_requests_early_and_urgent_ones_not_at_all)
{
	enum {
		SHARD_BYTES = 1 << 19,
		LENGTH = SHARD_BYTES / sizeof(int64_t) * 4,
		PUSHES = 2 * PS_LOG_FULL_BYTES / SHARD_BYTES
	};
	struct scene scene = set_scene(2, LENGTH, NULL);
	struct ps_shard *shard = copy_on(scene.primary, scene.shard);
	uint32_t rank = current_map(scene.job)->shards[scene.shard].backup.host;
	int64_t *values = malloc(LENGTH * sizeof(*values));
	struct til_ps_request *pushes[PUSHES];

	for (size_t at = 0; at < LENGTH; at++)
		values[at] = 1;
	kill_process(scene.trial, scene.backup, false);
	expect_success(scene.job, start_dense(scene.tables[0], TIL_PS_PUSH, values, NULL, NULL));
	start_server(scene.trial, rank, 0);
	cr_assert(sim_run_until(scene.job->sim, has_begun_copying, shard, 10 * SIM_S));
	pause_process(scene.trial, scene.job->servers[rank], 500 * SIM_MS);
	for (int i = 0; i < PUSHES; i++)
		pushes[i] = start_dense(scene.tables[0], TIL_PS_PUSH, values, NULL, NULL);
	sim_run_for(scene.job->sim, 100 * SIM_MS);
	cr_expect_lt(ps_log_unconfirmed_bytes(shard->log), PS_LOG_FULL_BYTES / 4);
	for (int i = 0; i < 2; i++) {
		struct til_ps_how urgent = {sizeof(urgent), .priority = 1};
		struct til_ps_request *request = start_dense(scene.tables[1], TIL_PS_PUSH, values, NULL, &urgent);

		cr_assert_eq(sim_job_wait(scene.job, request, 100 * SIM_MS), 0);
	}
	for (int i = 0; i < PUSHES; i++)
		expect_success(scene.job, pushes[i]);
	await_backups(scene.trial);
	cr_expect_eq(value_on(&scene, scene.job->servers[rank]), PUSHES + 3);
	end_scene(&scene);
	free(values);
}

/* Under the lease they are answered without the backup, and their rows are logged. */
Test(scenarios, a_paused_backup_bounds_the_log_of_pulls_that_make_rows)
{
	enum {
		ROW = 1024,
		COUNT = 256,
		IN_FLIGHT_BYTES = 3 << 20
	};
	static float rows[COUNT * ROW];
	struct scene scene = set_scene(2, 1, (const char *[]){"failover-timeout", "20s", NULL});
	const struct ps_replica_stats *stats = ps_shard_replica_stats(copy_on(scene.primary, scene.shard));
	struct til_ps_request *request = NULL;
	uint64_t ids[COUNT];

	sim_job_open_table(scene.job, &(struct til_ps_table_options){.row_length = ROW, .consistency = TIL_PS_ASYNC},
	                   scene.tables);
	for (uint64_t id = 0; !request;) {
		if (id > 0 && !scene.trial->action_count)
			pause_process(scene.trial, scene.backup, SIM_S);
		for (size_t i = 0; i < COUNT; id++)
			if (ps_shard_of_id(id, scene.trial->shards) == scene.shard)
				ids[i++] = id;
		request = start_rows(scene.tables[0], TIL_PS_PULL, ids, COUNT, NULL, rows, NULL);
		request = sim_job_wait(scene.job, request, 2 * PS_LEASE_NS) ? request : NULL;
	}
	cr_expect(stats->lag_bytes >= PS_LOG_FULL_BYTES && stats->lag_bytes <= PS_LOG_FULL_BYTES + IN_FLIGHT_BYTES,
	          "the log has %lu bytes", (unsigned long)stats->lag_bytes);
	expect_success(scene.job, request);
	end_scene(&scene);
}

Test(scenarios, workers_pause_for_a_lease_after_a_crash_and_for_the_timeout_after_a_silent_loss)
{
	for (int silently = 0; silently < 2; silently++) {
		struct scene scene = set_scene(3, 1, NULL);
		uint64_t began_ns = sim_now(scene.job->sim);

		kill_process(scene.trial, scene.primary, silently);
		expect_success(scene.job, push(&scene, 0));
		cr_expect_lt(sim_now(scene.job->sim) - began_ns,
		             silently ? FAILOVER_TIMEOUT_NS * 3 / 2 : 2 * PS_LEASE_NS);
		end_scene(&scene);
	}
}

static void fail_data_link(uint32_t servers, uint64_t at_ns)
{
	struct trial *trial =
	        trial_create(&(struct trial_options){{2, servers}, exercises_named("counts, sparse, async"), 8});

	sim_run_for(trial->job->sim, at_ns);
	trial_note(trial, "the data link of server 1 of %u fails at %u ns", servers, (unsigned)at_ns);
	sim_set_link(trial->job->servers[1]->node, 0, false);
	trial_run(trial);
	trial_verify(trial);
	trial_assert(trial, strstr(trial->job->servers[1]->failure, "is cut off"), "%s",
	             trial->job->servers[1]->failure);
	trial_end(trial);
	trial_destroy(trial);
}

/* At some instants the workers' requests have all been acknowledged, and only the logs have anything under way. */
Test(scenarios, a_server_whose_data_link_fails_is_lost_though_the_scheduler_reaches_it)
{
	for (uint64_t at_ns = 100 * SIM_US; at_ns < 160 * SIM_US; at_ns += 3 * SIM_US)
		for (uint32_t servers = 2; servers <= 3; servers++)
			fail_data_link(servers, at_ns);
}

/* A NIC's connection manager may take seconds to repeat a lost request. */
Test(scenarios, a_new_primary_that_is_slow_to_connect_to_is_waited_for)
{
	struct scene scene = set_scene(3, 1, NULL);
	struct sim_process *worker = scene.job->workers[0];

	cut_path(scene.trial, worker, scene.backup, 5 * SIM_S);
	kill_process(scene.trial, scene.primary, false);
	expect_success(scene.job, push(&scene, 0));
	cr_expect_eq(pulled(&scene), 1);
	end_scene(&scene);
}

Test(scenarios, pushes_and_pulls_go_on_without_a_scheduler_and_a_new_one_still_fails_over)
{
	struct scene scene = set_scene(3, 1, NULL);

	kill_process(scene.trial, scene.job->scheduler, false);
	for (int second = 1; second <= 40; second++) {
		sim_run_for(scene.job->sim, SIM_S);
		cr_assert_eq(sim_job_wait(scene.job, push(&scene, second % 2), SIM_MS), 0);
		cr_assert_eq(pulled(&scene), second);
	}
	kill_process(scene.trial, scene.primary, false);
	restart_scheduler(scene.trial, SIM_S);
	expect_success(scene.job, push(&scene, 0));
	cr_expect_eq(pulled(&scene), 41);
	end_scene(&scene);
}

static void lose_both_copies(const struct scene *scene, const char *words)
{
	kill_process(scene->trial, scene->primary, false);
	sim_run_for(scene->job->sim, 2 * SIM_CONTROL_NS);
	kill_process(scene->trial, scene->backup, false);
	expect_failure(scene->job, push(scene, 0), -ECONNABORTED, "both its copies are gone");
	cr_expect(strstr(til_last_error(), words), "%s", til_last_error());
	trial_destroy(scene->trial);
}

Test(scenarios, a_second_death_without_a_checkpoint_says_so)
{
	struct scene scene = set_scene(3, 1, NULL);

	lose_both_copies(&scene, "no checkpoint");
}

Test(scenarios, a_second_death_falls_back_to_the_checkpoint_and_the_resumed_job_has_backups)
{
	struct folder folder = make_folder();
	const char *settings[] = {"checkpoint-dir", folder.path, NULL};
	struct scene scene = set_scene(3, 1, settings);
	struct ps_control_request request = {0};

	expect_success(scene.job, push(&scene, 0));
	ps_member_begin_checkpoint(scene.job->workers[0]->ps->member, &request);
	cr_assert_geq(sim_job_await_reply(scene.job->workers[0], &request), 0, "%s", til_last_error());
	expect_success(scene.job, push(&scene, 0));
	lose_both_copies(&scene, "checkpoint 1");

	scene = set_scene(3, 1, settings);
	kill_process(scene.trial, scene.primary, false);
	cr_expect_eq(pulled(&scene), 1);
	end_scene(&scene);
	remove_folder(&folder);
}
