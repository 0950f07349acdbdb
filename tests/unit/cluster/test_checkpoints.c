#include "rig.h"

#include <stdlib.h>

TestSuite(cuts, .fini = rig_close);

static uint32_t order; /* The latest that a worker has been given. */

static void run(enum til_ps_consistency consistency, uint64_t every_ns)
{
	struct ps_scheduler_config config = config_for(2, 2);

	strcpy(config.checkpoints.dir, "/saved");
	config.checkpoints.every_ns = every_ns;
	config.elastic = consistency == TIL_PS_ASYNC;
	rig_run(&config);
	open_table(dense_spec("weights", 100, consistency));
}

static void request(struct node *node)
{
	say(node, (struct ps_message){.type = PS_CHECKPOINT, .id = 5});
}

static void prepare(void)
{
	expect_disk(PS_DISK_PREPARE)->summary.number = 3;
	finish_disk(0, "");
}

static void announce(int rank, uint64_t step, uint64_t round)
{
	say(rig.workers[rank], (struct ps_message){.type = PS_HELD,
	                                           .id = order,
	                                           .number = step,
	                                           .body = &(struct ps_round){0, round},
	                                           .bytes = sizeof(struct ps_round)});
}

static void hold(int rank, uint64_t step)
{
	order = expect(rig.workers[rank], PS_HOLD)->id;
	announce(rank, step, 0);
}

static const struct ps_message *expect_advance(int rank, uint64_t step)
{
	const struct ps_message *message = expect(rig.workers[rank], PS_ADVANCE);

	cr_assert_eq(message->number, step);
	order = message->id;
	return message;
}

static void reach(int rank, uint64_t step, const char *position)
{
	say(rig.workers[rank],
	    (struct ps_message){
	            .type = PS_REACHED, .id = order, .number = step, .body = position, .bytes = strlen(position) + 1});
}

static void advance_to_step_12(void)
{
	prepare();
	hold(0, 11);
	hold(1, 12);
	expect_advance(0, 12);
	expect_advance(1, 12);
}

static void cut(int server)
{
	cr_assert_eq(expect(rig.servers[server], PS_CUT)->number, 3);
	say(rig.servers[server], (struct ps_message){.type = PS_CUT_DONE});
}

static void written(int server, int status, const char *text)
{
	if (status)
		say(rig.servers[server],
		    (struct ps_message){.type = PS_WRITTEN, .status = status, .body = text, .bytes = strlen(text)});
	else
		send_receipts(rig.servers[server], text);
}

static void go_as_far_as_writing(void)
{
	advance_to_step_12();
	reach(0, 12, "zero");
	expect_nothing(rig.servers[0]);
	reach(1, 12, "one");
	cut(0);
	expect_nothing(rig.workers[0]);
	cut(1);
	expect(rig.workers[0], PS_RELEASE);
	expect(rig.workers[1], PS_RELEASE);
}

static const struct ps_disk_job *write_all(void)
{
	written(1, 0, "second");
	written(0, 0, "first");
	return expect_disk(PS_DISK_COMMIT);
}

Test(cuts, a_sync_job_is_saved_at_one_step_with_the_positions_of_that_step)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[1]);
	go_as_far_as_writing();
	reach(0, 20, "later");
	const struct ps_disk_job *job = write_all();

	cr_expect(job->summary.number == 3 && job->summary.step == 12 && job->summary.worker_count == 2);
	cr_expect_str_eq(job->summary.positions[0].data, "zero");
	cr_expect_str_eq(job->receipts[1], "second");
	expect_nothing(rig.servers[1]);
	finish_disk(0, "");
	expect_text(rig.servers[1], PS_REPLY, 0, "");
}

static void attach(int rank, uint64_t step, const char *state)
{
	say(rig.workers[rank], (struct ps_message){.type = PS_STATE, .body = state, .bytes = strlen(state) + 1});
	say(rig.workers[rank], (struct ps_message){.type = PS_STATE_STEP, .number = step, .status = 1});
}

Test(cuts, async_workers_far_apart_are_not_stopped_and_an_idle_one_is_saved_with_its_earlier_state)
{
	run(TIL_PS_ASYNC, 0);
	attach(0, 0, "zero");
	attach(1, 0, "one");
	request(rig.servers[1]);
	prepare();
	hold(0, 5000);
	hold(1, 7);
	rig_wait(1);
	for (int rank = 0; rank < 2; rank++) {
		expect(rig.workers[rank], PS_RELEASE);
		expect_advance(rank, TIL_NEVER);
	}
	attach(0, 5000, "newer");
	reach(0, 5000, "");
	/* A state without its step does not count yet. */
	say(rig.workers[1], (struct ps_message){.type = PS_STATE, .body = "torn", .bytes = 5});
	expect_nothing(rig.servers[0]);
	rig_wait(6 * SECOND);
	cut(0);
	cut(1);
	const struct ps_disk_job *job = write_all();

	cr_expect_str_eq(job->summary.states[0]->data, "newer");
	cr_expect_str_eq(job->summary.states[1]->data, "one");
}

Test(cuts, a_checkpoint_builds_on_the_one_before_unless_that_failed_after_its_cut)
{
	struct ps_scheduler_config config = config_for(2, 2);

	strcpy(config.checkpoints.dir, "/saved");
	config.checkpoints.incremental = true;
	rig_run(&config);
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	for (int attempt = 0; attempt < 3; attempt++) {
		request(rig.servers[1]);
		go_as_far_as_writing();
		cr_expect_eq(write_all()->summary.parent, attempt == 1 ? 3 : 0);
		finish_disk(attempt == 1 ? -ENOSPC : 0, "");
		expect(rig.servers[1], PS_REPLY);
	}
}

Test(cuts, an_async_job_stops_at_no_step_and_a_dead_worker_does_not_hold_it_up)
{
	run(TIL_PS_ASYNC, 0);
	request(rig.workers[0]);
	prepare();
	expect_advance(0, TIL_NEVER);
	hang_up(rig.workers[1]);
	confirm_presence(1, PS_WORKER_DIED);
	reach(0, 3, "zero");
	expect(rig.servers[0], PS_CUT);
}

Test(cuts, a_table_that_a_host_may_still_refuse_is_left_out)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[1]);
	advance_to_step_12();
	ask_for_table(rig.workers[0], dense_spec("bias", 10, TIL_PS_SYNC));
	say(rig.servers[0],
	    (struct ps_message){.type = PS_TABLE_MADE, .number = expect(rig.servers[0], PS_MAKE_TABLE)->number});
	reach(0, 12, "zero");
	reach(1, 12, "one");
	cr_expect_eq(expect(rig.servers[0], PS_CUT)->rank, 1, "only the first table is saved");
}

Test(cuts, a_request_before_the_cut_shares_it_and_one_after_gets_its_own)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	request(rig.servers[1]);
	go_as_far_as_writing();
	request(rig.workers[0]);
	write_all();
	finish_disk(0, "");
	expect_text(rig.servers[0], PS_REPLY, 0, "");
	expect_text(rig.servers[1], PS_REPLY, 0, "");
	expect_nothing(rig.workers[0]);
	expect_disk(PS_DISK_PREPARE);
}

Test(cuts, workers_that_ask_together_all_wait_for_one_checkpoint)
{
	struct ps_message together = {.type = PS_BARRIER, .status = 1, .role = TIL_PS_WORKER, .number = TIL_NEVER};

	run(TIL_PS_SYNC, 0);
	say(rig.workers[0], together);
	cr_expect_null(ps_scheduler_take_disk_job(rig.scheduler));
	say(rig.workers[1], together);
	go_as_far_as_writing();
	write_all();
	finish_disk(0, "");
	expect_text(rig.workers[0], PS_REPLY, 0, "");
	expect_text(rig.workers[1], PS_REPLY, 0, "");
	cr_expect_null(ps_scheduler_take_disk_job(rig.scheduler));
}

Test(cuts, an_order_to_stop_waits_for_a_checkpoint_that_is_cut_after_it)
{
	run(TIL_PS_SYNC, SECOND);
	rig_wait(SECOND);
	go_as_far_as_writing();
	ps_scheduler_save_and_stop(rig.scheduler);
	write_all();
	finish_disk(0, "");
	go_as_far_as_writing();
	write_all();
	expect_nothing(rig.workers[0]);
	finish_disk(0, "");
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "stopped by SIGTERM");
}

Test(cuts, a_round_that_one_worker_joins_late_outdates_what_the_others_have_reported)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	advance_to_step_12();
	reach(0, 12, "zero");
	announce(1, 12, 7);
	reach(1, 12, "one");
	expect_nothing(rig.servers[0]);
	for (int rank = 0; rank < 2; rank++) {
		const struct ps_message *advance = expect_advance(rank, 12);

		cr_expect(advance->bytes == sizeof(struct ps_round) && ps_round_at(advance->body, 0).number == 7);
		announce(rank, 12, 7);
		reach(rank, 12, "again");
	}
	cut(0);
}

Test(cuts, a_worker_that_has_stopped_waits_one_second_at_first_and_then_twice_as_long)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	prepare();
	for (uint64_t limit_ns = SECOND; limit_ns <= 4 * SECOND; limit_ns *= 2) {
		for (int rank = 0; rank < 2; rank++)
			hold(rank, 12);
		for (int rank = 0; rank < 2; rank++)
			expect_advance(rank, 12);
		reach(0, 12, "zero");
		rig_wait(limit_ns - 1);
		expect_nothing(rig.workers[0]);
		rig_wait(1);
		for (int rank = 0; rank < 2; rank++)
			expect(rig.workers[rank], PS_RELEASE);
		reach(1, 12, "too late");
		rig_wait(limit_ns);
		expect_nothing(rig.servers[0]);
	}
}

Test(cuts, a_step_that_does_not_close_is_given_up_and_the_workers_go_on)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	advance_to_step_12();
	rig_wait(19 * SECOND + SECOND / 2);
	reach(0, 12, "zero");
	rig_wait(SECOND / 2);
	expect_text(rig.servers[0], PS_REPLY, -ETIMEDOUT, "worker 1 did not finish step 12 within 20 s");
	expect(rig.workers[0], PS_RELEASE);
	expect(rig.workers[1], PS_RELEASE);
	reach(1, 12, "too late");
	expect_nothing(rig.servers[1]);
	cr_expect_eq(expect_disk(PS_DISK_DISCARD)->summary.number, 3);
	finish_disk(0, "");
	request(rig.servers[0]);
	go_as_far_as_writing();
}

Test(cuts, a_full_disk_is_reported_and_cleared_once_every_host_has_stopped_writing)
{
	run(TIL_PS_SYNC, 0);
	request(rig.workers[0]);
	go_as_far_as_writing();
	written(1, -ENOSPC, "the disk is full");
	expect_text(rig.workers[0], PS_REPLY, -ENOSPC,
	            "earlier one stands: server 1 (pid 101 on node7): the disk is full");
	cr_expect_null(ps_scheduler_take_disk_job(rig.scheduler));
	written(0, 0, "first");
	expect_disk(PS_DISK_DISCARD);
}

Test(cuts, a_folder_that_cannot_be_made_troubles_no_worker)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	expect_disk(PS_DISK_PREPARE);
	finish_disk(-EROFS, "read-only");
	expect_text(rig.servers[0], PS_REPLY, -EROFS, "read-only");
	expect_nothing(rig.workers[0]);
}

Test(cuts, a_worker_that_has_left_keeps_its_last_position)
{
	run(TIL_PS_SYNC, 0);
	reach(1, 12, "finished");
	leave(1);
	request(rig.servers[0]);
	prepare();
	hold(0, 12);
	expect_advance(0, 12);
	reach(0, 12, "zero");
	cut(0);
	cut(1);
	cr_expect_str_eq(write_all()->summary.positions[1].data, "finished");
}

Test(cuts, the_job_does_not_end_under_a_checkpoint)
{
	run(TIL_PS_SYNC, 0);
	request(rig.workers[0]);
	go_as_far_as_writing();
	leave(0);
	leave(1);
	write_all();
	expect_nothing(rig.servers[0]);
	finish_disk(0, "");
	expect(rig.servers[0], PS_END);
}

Test(cuts, the_timer_counts_from_the_end_of_the_last_one)
{
	run(TIL_PS_SYNC, 30 * SECOND);
	rig_wait(30 * SECOND);
	go_as_far_as_writing();
	rig_wait(100 * SECOND);
	write_all();
	finish_disk(0, "");
	rig_wait(29 * SECOND);
	cr_expect_null(ps_scheduler_take_disk_job(rig.scheduler));
	rig_wait(SECOND);
	expect_disk(PS_DISK_PREPARE);
}

Test(cuts, a_host_whose_disk_hangs_does_not_keep_the_job_for_ever)
{
	run(TIL_PS_SYNC, 0);
	request(rig.servers[0]);
	go_as_far_as_writing();
	written(0, 0, "first");
	leave(0);
	leave(1);
	rig_wait(3700 * SECOND);
	expect_text(rig.servers[0], PS_REPLY, -ETIMEDOUT, "for server 1");
	expect(rig.servers[0], PS_END);
}

/* Both workers leave after a change, and the final checkpoint gets as far as its writing. */
static void finish_with_changes(void)
{
	say(rig.workers[0], (struct ps_message){.type = PS_REACHED, .status = 1, .number = 40});
	leave(0);
	leave(1);
	prepare();
	cut(0);
	cut(1);
}

Test(cuts, a_job_with_a_timer_saves_its_last_changes_before_it_ends)
{
	run(TIL_PS_SYNC, 30 * SECOND);
	rig_wait(30 * SECOND);
	go_as_far_as_writing();
	rig_wait(2 * SECOND);
	write_all();
	finish_disk(0, "");
	rig_wait(5 * SECOND);
	const struct ps_checkpoint_stats *stats = ps_scheduler_checkpoint_stats(rig.scheduler);

	cr_expect(stats->written == 1 && stats->duration_ns == 2 * SECOND && stats->age_ns == 7 * SECOND);
	finish_with_changes();
	cr_expect_eq(write_all()->summary.step, 40);
	expect_nothing(rig.servers[0]);
	finish_disk(0, "");
	expect(rig.servers[0], PS_END);
}

Test(cuts, a_job_whose_final_checkpoint_fails_has_failed)
{
	run(TIL_PS_SYNC, 30 * SECOND);
	finish_with_changes();
	write_all();
	finish_disk(-ENOSPC, "the disk is full");
	expect_text(rig.servers[0], PS_FAILED, -ECONNABORTED, "its final checkpoint failed: the disk is full");
	cr_expect_eq(ps_scheduler_checkpoint_stats(rig.scheduler)->failed, 1);
}

Test(cuts, a_final_checkpoint_that_a_workers_death_prevents_does_not_fail_the_job)
{
	run(TIL_PS_ASYNC, 30 * SECOND);
	finish_with_changes();
	written(0, -EPIPE, "worker 1 has died");
	written(1, 0, "second");
	expect_disk(PS_DISK_DISCARD);
	finish_disk(0, "");
	expect(rig.servers[0], PS_END);
}

Test(cuts, a_job_that_has_changed_nothing_since_its_checkpoint_is_not_saved_again)
{
	run(TIL_PS_SYNC, 30 * SECOND);
	rig_wait(30 * SECOND);
	go_as_far_as_writing();
	write_all();
	finish_disk(0, "");
	leave(0);
	leave(1);
	expect(rig.servers[0], PS_END);
}

/* An elastic job of three workers resumes from a checkpoint with a sync table and four positions. */
static void resume_with_positions(const char *const saved[4])
{
	struct ps_scheduler_config config = config_for(3, 1);

	strcpy(config.checkpoints.dir, "/saved");
	config.elastic = true;
	rig_gather(&config);
	struct ps_checkpoint_summary *summary = &expect_disk(PS_DISK_FIND_NEWEST)->summary;

	*summary = (struct ps_checkpoint_summary){.number = 7, .step = 70, .worker_count = 4, .table_count = 1};
	summary->positions = calloc(4, sizeof(*summary->positions));
	for (int rank = 0; rank < 4; rank++)
		if (saved[rank])
			summary->positions[rank] = (struct ps_position){strdup(saved[rank]), strlen(saved[rank]) + 1};
	summary->tables = calloc(1, sizeof(*summary->tables));
	summary->tables[0] = dense_spec("weights", 100, TIL_PS_SYNC);
	finish_disk(1, "");
	rig_start();
}

Test(cuts, a_trainer_in_the_rank_of_a_newcomer_that_only_pulled_resumes_with_the_others)
{
	resume_with_positions((const char *[4]){"zero", "one"});
	cr_expect_str_eq((char *)rig.workers[1]->welcome.position, "one");
	cr_expect_str_eq((char *)rig.workers[2]->welcome.position, "zero");
	struct node *newcomer = greet(hello_for(TIL_PS_WORKER, 3));

	cr_expect_eq(expect_welcome(newcomer)->restored_position_bytes, 0, "a newcomer takes no part in rounds");
}

Test(cuts, worker_0_resumes_with_the_others_if_it_saved_no_position)
{
	resume_with_positions((const char *[4]){NULL, "one", "two"});
	cr_expect_str_eq((char *)rig.workers[0]->welcome.position, "one");
}
