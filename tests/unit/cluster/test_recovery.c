/* A job with replicas while it has no scheduler, and what a restarted one makes of it. */
#include "cluster/member/internal.h"
#include "wired.h"

TestSuite(recovery, .fini = wired_close);

static void form(uint32_t workers, uint32_t servers, bool elastic, bool saves)
{
	struct ps_scheduler_config config = wired_config(workers, servers);

	config.elastic = elastic;
	strcpy(config.checkpoints.dir, saves ? "/checkpoints" : "");
	wired_open(&config, 1);
	wired_form();
}

static void restart(void)
{
	wired_kill_scheduler();
	wired_start_scheduler();
}

static void begin_barrier(struct process *worker, unsigned calls)
{
	ps_member_begin_barrier(worker->member, &worker->request, TIL_PS_WORKER, calls, 0);
}

static int open_named(struct process *worker, const char *name)
{
	struct ps_table_spec spec = dense_spec(name, 100, TIL_PS_ASYNC);

	ps_member_begin_open_table(worker->member, &worker->request, &spec);
	return wired_finish(worker);
}

static void expect_failure(const struct process *process, const char *part)
{
	cr_expect(strstr(process->why, part), "\"%s\" lacks \"%s\"", process->why, part);
}

static void expect_well(const struct process *process)
{
	cr_expect_str_empty(process->why, "%s", process->why);
	cr_expect(ps_member_is_present(process->member, TIL_PS_SCHEDULER, 0));
}

Test(recovery, without_replicas_the_job_dies_with_its_scheduler)
{
	struct ps_scheduler_config config = wired_config(1, 2);

	config.replicas = 1;
	wired_open(&config, 1);
	wired_form();
	restart();
	wired_wait(SECOND);
	expect_failure(wired_worker(0), "died");
	expect_failure(wired_server(0), "died");
}

Test(recovery, a_call_fails_after_the_timeout_but_the_worker_goes_on)
{
	form(1, 2, false, false);
	wired_kill_scheduler();
	wired_wait(500 * SECOND);

	uint64_t began_ns = wired.now_ns;

	cr_expect_eq(open_named(wired_worker(0), "late"), -ETIMEDOUT);
	cr_expect(strstr(til_last_error(), "for a scheduler at node0:7470") &&
	                  strstr(til_last_error(), "start it again"),
	          "%s", til_last_error());
	cr_expect_eq((wired.now_ns - began_ns) / SECOND, 100);
	cr_expect_not(ps_member_is_present(wired_worker(0)->member, TIL_PS_SCHEDULER, 0));
	wired_start_scheduler();
	cr_expect_eq(open_named(wired_worker(0), "late"), 0, "%s", til_last_error());
	expect_well(wired_server(0));
}

Test(recovery, a_server_that_nobody_uses_ends_after_the_join_timeout)
{
	form(1, 2, false, false);
	wired_kill_scheduler();
	wired_wait(100 * SECOND);
	wired_server(0)->is_in_use = false;
	wired_wait(52 * SECOND);
	cr_expect_str_empty(wired_server(0)->why);
	wired_wait(18 * SECOND);
	expect_failure(wired_server(0), "with no worker connected");
	cr_expect_str_empty(wired_server(1)->why);
}

Test(recovery, nodes_give_up_on_a_silent_scheduler_and_find_the_next)
{
	form(1, 2, false, false);
	for (unsigned index = 0; index < wired.count; index++)
		wired.processes[index].is_cut_off = true;
	restart();
	for (unsigned index = 0; index < wired.count; index++)
		wired.processes[index].is_cut_off = false;
	cr_expect_eq(open_named(wired_worker(0), "table"), 0, "%s", til_last_error());
	expect_well(wired_server(1));
}

Test(recovery, a_server_that_comes_back_too_late_has_been_replaced_and_is_told_so)
{
	form(1, 3, false, false);
	wired_server(0)->is_cut_off = true;
	restart();
	wired_wait(5 * SECOND);
	for (uint32_t index = 0; index < wired_worker(0)->map->count; index++) {
		const struct ps_partition *shard = &wired_worker(0)->map->shards[index];

		cr_expect(!ps_is_primary(shard, 0) && !ps_is_backup(shard, 0) &&
		          shard->backup_state == PS_BACKUP_CURRENT);
	}
	wired_server(0)->is_cut_off = false;
	wired_wait(15 * SECOND);
	expect_failure(wired_server(0), "was dropped from the job");
	expect_well(wired_worker(0));
}

Test(recovery, a_view_with_another_number_of_shards_is_refused)
{
	form(1, 3, false, false);
	struct process *server = wired_server(0);
	struct ps_bytes body = {0}, *kept = &server->member->view->map;

	server->map->count--;
	server->map->epoch++;
	for (int rank = 0; rank < 3; rank++)
		ps_code_host(&(struct ps_codec){.out = &body}, &(struct ps_host){.lcores = 1});
	ps_code_map(&(struct ps_codec){.out = &body}, &server->map, 3);
	ps_bytes_free(kept);
	ps_message_put_body(kept, (struct ps_message){.type = PS_MAP, .rank = 3}, &body);
	restart();
	wired_wait(5 * SECOND);
	expect_well(wired_worker(0));
	cr_expect(wired_worker(0)->map->count == 6 && !ps_is_primary(wired_worker(0)->map->shards, 0));
}

Test(recovery, a_stale_backup_is_not_promoted_though_its_server_thinks_it_current)
{
	form(1, 2, false, false);
	wired_server(1)->is_cut_off = true;
	wired_wait(3 * SECOND);
	wired_kill_scheduler();
	wired_kill(wired_server(0));
	wired_server(1)->is_cut_off = false;
	wired_wait(15 * SECOND);
	wired_start_scheduler();
	wired_wait(15 * SECOND);
	expect_failure(wired_worker(0), "both its copies are gone");
	expect_failure(wired_server(1), "has lost its job");
}

Test(recovery, the_loss_of_a_shard_names_the_checkpoint_on_disk)
{
	form(1, 2, false, true);
	wired.disk.number = 7;
	wired_kill_scheduler();
	wired_kill(wired_server(0));
	wired_kill(wired_server(1));
	wired_start_scheduler();
	wired_wait(15 * SECOND);
	expect_failure(wired_worker(0), "resumes from checkpoint 7");
	expect_failure(&wired.own, "resumes from checkpoint 7");
}

Test(recovery, a_missing_worker_fails_a_job_that_is_not_elastic)
{
	form(2, 2, false, false);
	wired_kill_scheduler();
	wired_kill(wired_worker(1));
	wired_start_scheduler();
	/* It may need 12 s to give up on a silent scheduler, and 2 s to dial. */
	wired_wait(13 * SECOND);
	cr_expect_str_empty(wired_worker(0)->why);
	wired_wait(2 * SECOND);
	expect_failure(wired_worker(0), "worker 1 did not come back");
}

Test(recovery, an_elastic_job_replaces_a_missing_worker_with_the_next_incarnation)
{
	form(2, 2, true, false);
	wired_kill(wired_worker(1));

	struct process *second = wired_add(TIL_PS_WORKER, 1);

	wired_wait(SECOND);
	cr_assert_eq(ps_member_info(second->member)->incarnation, 1);
	wired_kill_scheduler();
	wired_kill(second);

	struct process *third = wired_add(TIL_PS_WORKER, PS_ANY_RANK);

	wired_start_scheduler();
	wired_wait(6 * SECOND);
	cr_assert_eq(ps_member_poll_start(third->member), 0, "%s", third->why);
	cr_expect_eq(ps_member_info(third->member)->worker_rank, 1);
	cr_expect_eq(ps_member_info(third->member)->incarnation, 2);
	cr_expect_eq(wired_server(0)->incarnations[1], 2);
	cr_expect_arr_eq(ps_member_info(third->member)->token, ps_member_info(wired_server(0)->member)->token,
	                 PS_TOKEN_BYTES);
}

Test(recovery, a_worker_may_be_joining_at_any_point)
{
	for (unsigned moves = 0; moves < 40; moves++) {
		form(1, 2, true, false);

		struct process *newcomer = wired_add(TIL_PS_WORKER, PS_ANY_RANK);

		for (unsigned until = wired.moves + moves; wired.moves < until;)
			wired_move(TIL_NEVER);
		restart();
		wired_wait(2 * SECOND);
		cr_assert_eq(ps_member_poll_start(newcomer->member), 0, "after %u moves: %s", moves, newcomer->why);
		cr_expect(wired_server(0)->is_present[1] && wired_server(1)->is_present[1]);
		begin_barrier(newcomer, 0);
		begin_barrier(wired_worker(0), 0);
		cr_expect(!wired_finish(newcomer) && !wired_finish(wired_worker(0)));
		wired_close();
	}
}

Test(recovery, a_barrier_of_others_does_not_release_a_worker_that_was_not_in_it)
{
	form(3, 2, false, false);
	begin_barrier(wired_worker(0), 2);
	begin_barrier(wired_worker(1), 2);
	cr_assert(!wired_finish(wired_worker(0)) && !wired_finish(wired_worker(1)));
	begin_barrier(wired_worker(2), 2);
	restart();
	wired_wait(5 * SECOND);
	cr_expect_eq(ps_member_poll(wired_worker(2)->member, &wired_worker(2)->request), -EINPROGRESS);
	begin_barrier(wired_worker(0), 2);
	cr_expect(!wired_finish(wired_worker(0)) && !wired_finish(wired_worker(2)));
}

Test(recovery, a_barrier_is_remembered_when_the_only_worker_that_passed_it_has_left)
{
	form(2, 2, false, false);
	begin_barrier(wired_worker(1), 0);
	wired_wait(SECOND);
	wired_worker(1)->is_cut_off = true;
	begin_barrier(wired_worker(0), 0);
	cr_assert_eq(wired_finish(wired_worker(0)), 0);
	ps_member_begin_leave(wired_worker(0)->member, &wired_worker(0)->request);
	cr_assert_eq(wired_finish(wired_worker(0)), 0);
	wired_exit(wired_worker(0));
	wired_kill_scheduler();
	wired_worker(1)->is_cut_off = false;
	wired_wait(15 * SECOND);
	wired_start_scheduler();
	cr_expect_eq(wired_finish(wired_worker(1)), 0, "%s", til_last_error());
}

Test(recovery, saved_tables_are_restored_later_unless_they_were_dropped)
{
	struct ps_scheduler_config config = wired_config(1, 2);

	strcpy(config.checkpoints.dir, "/checkpoints");
	wired_open(&config, 1);
	wired.disk = (struct wired_disk){
	        .number = 3, .positions = {30}, .states = {30}, .tables = {"open", "dropped", "unopened"}};
	wired_form();

	struct process *worker = wired_worker(0);

	cr_assert(open_named(worker, "open") == 1 && open_named(worker, "dropped") == 1);
	ps_member_begin_drop_table(worker->member, &worker->request, 1);
	cr_assert_eq(wired_finish(worker), 0);
	restart();
	cr_expect(open_named(worker, "open") == 1 && worker->request.number == 0);
	cr_expect(open_named(worker, "dropped") == 0 && worker->request.number == 2);
	cr_expect(open_named(worker, "unopened") == 1 && wired_server(1)->restored[3]);
	ps_member_begin_fetch_state(worker->member, &worker->request);
	cr_assert_eq(wired_finish(worker), 0, "%s", til_last_error());
	cr_expect(worker->request.body.end == 8 && worker->request.body.data[0] == 30);
}

Test(recovery, no_checkpoint_begins_while_a_server_may_still_write_the_last)
{
	form(1, 2, false, true);
	cr_assert_eq(open_named(wired_worker(0), "table"), 0);
	wired_server(1)->stalls = true;
	ps_member_begin_checkpoint(wired_worker(0)->member, &wired_worker(0)->request);
	wired_wait(SECOND);
	cr_assert(wired_worker(0)->is_held);
	restart();
	wired_wait(5 * SECOND);
	cr_expect_not(wired_worker(0)->is_held);
	wired_server(1)->stalls = false;
	cr_expect_eq(wired_finish(wired_worker(0)), 0, "%s", til_last_error());
	cr_expect_eq(wired.disk.number, 1);
}

Test(recovery, a_scheduler_that_cannot_read_the_folder_fails_alone)
{
	form(1, 2, false, true);
	wired.disk.status = -EBUSY;
	restart();
	wired_wait(20 * SECOND);
	expect_failure(&wired.own, "cannot take over the running job: the folder is in use");
	restart();
	wired_wait(3 * SECOND);
	wired.disk.status = 0;
	wired_wait(2 * SECOND);
	expect_well(wired_worker(0));
}

Test(recovery, a_stop_that_is_asked_for_meanwhile_still_saves_the_job)
{
	form(1, 2, false, true);
	cr_assert_eq(open_named(wired_worker(0), "table"), 0);
	restart();
	wired_server(1)->is_cut_off = true;
	wired_wait(SECOND);
	ps_scheduler_save_and_stop(wired.scheduler);
	wired_server(1)->is_cut_off = false;
	wired_wait(SECOND);
	cr_expect_eq(wired.disk.number, 1);
	expect_failure(wired_worker(0), "stopped by SIGTERM");
}

Test(recovery, readers_hold_nothing_up_and_keep_their_ranks_for_a_while)
{
	form(1, 2, false, false);
	cr_assert_eq(open_named(wired_worker(0), "table"), 0);

	struct process *stays = wired_add(TIL_PS_READER, PS_ANY_RANK);

	wired_wait(SECOND);

	struct process *goes = wired_add(TIL_PS_READER, PS_ANY_RANK);

	wired_wait(SECOND);
	wired_kill_scheduler();
	wired_kill(goes);
	stays->is_cut_off = true;
	wired_start_scheduler();

	struct process *comes = wired_add(TIL_PS_READER, PS_ANY_RANK);

	wired_wait(SECOND);
	expect_well(wired_worker(0));
	cr_expect_eq(ps_member_info(comes->member)->reader_rank, 2);
	stays->is_cut_off = false;
	ps_member_begin_find_table(stays->member, &stays->request, "table");
	cr_expect_eq(wired_finish(stays), 0, "%s", til_last_error());
	wired_wait(15 * SECOND);
	cr_expect(wired_server(0)->is_present[WIRED_RANKS] && !wired_server(0)->is_present[WIRED_RANKS + 1]);
}

static void count_mail(void *count, const void *data, size_t bytes)
{
	*(int *)count += bytes == 2 && !memcmp(data, "hi", 2);
}

Test(recovery, mail_waits_for_the_next_scheduler)
{
	int count = 0;

	form(2, 2, false, false);
	ps_member_on_mail(wired_worker(1)->member, count_mail, &count);
	wired_kill_scheduler();
	cr_assert_eq(ps_member_mail(wired_worker(0)->member, TIL_PS_WORKER, 1, "hi", 2), 0);
	wired_start_scheduler();
	wired_wait(SECOND);
	cr_expect_eq(count, 1);
}

/* Leaves one server of a job whose other processes are dead. */
static struct process *leave_a_stray(void)
{
	form(1, 2, false, false);
	wired_kill_scheduler();
	wired_kill(wired_server(1));
	wired_kill(wired_worker(0));
	return wired_server(0);
}

static struct process *add_another_job(void)
{
	wired_add(TIL_PS_SERVER, 0);
	wired_add(TIL_PS_SERVER, 1);
	return wired_add(TIL_PS_WORKER, 0);
}

Test(recovery, a_stray_server_that_comes_first_only_delays_the_next_job)
{
	struct process *stray = leave_a_stray();

	wired_start_scheduler();
	wired_wait(SECOND);

	struct process *worker = add_another_job();

	wired_wait(15 * SECOND);
	expect_failure(stray, "goes on with another job");
	cr_expect_eq(open_named(worker, "table"), 0, "%s", til_last_error());
}

Test(recovery, a_stray_server_that_comes_later_does_not_disturb_the_next_job)
{
	struct process *stray = leave_a_stray(), *worker = add_another_job();

	stray->is_cut_off = true;
	wired_start_scheduler();
	wired_wait(SECOND);
	stray->is_cut_off = stray->is_in_use = false;
	wired_wait(70 * SECOND);
	expect_failure(stray, "it is the scheduler of another job");
	cr_expect_eq(open_named(worker, "table"), 0, "%s", til_last_error());
}

Test(recovery, a_stray_reader_does_not_delay_the_next_job)
{
	form(1, 2, false, false);
	wired_add(TIL_PS_READER, PS_ANY_RANK);
	wired_wait(SECOND);
	wired_kill_scheduler();
	for (unsigned index = 0; index < 3; index++)
		wired_kill(&wired.processes[index]);
	wired_start_scheduler();
	wired_wait(SECOND);

	struct process *worker = add_another_job();

	wired_wait(SECOND);
	cr_expect_eq(ps_member_poll_start(worker->member), 0);
}

Test(recovery, a_job_that_only_some_nodes_were_welcomed_to_fails_and_says_why)
{
	struct ps_scheduler_config config = wired_config(1, 2);

	wired_open(&config, 1);
	wired_add(TIL_PS_WORKER, 0);
	wired_wait(SECOND);
	wired.processes[0].is_cut_off = true;
	wired_add(TIL_PS_SERVER, 0);
	wired_add(TIL_PS_SERVER, 1);
	wired_wait(SECOND);
	wired.processes[0].is_cut_off = false;
	restart();
	wired_wait(15 * SECOND);
	expect_failure(&wired.own, "the job was still starting, so start it again");
}

Test(recovery, a_worker_that_left_with_no_scheduler_is_not_taken_for_dead)
{
	for (int is_late = 0; is_late < 2; is_late++) {
		form(2, 2, false, false);
		wired_kill_scheduler();
		ps_member_begin_leave(wired_worker(0)->member, &wired_worker(0)->request);
		cr_assert_eq(wired_finish(wired_worker(0)), -ETIMEDOUT);
		cr_expect_lt(wired.now_ns, 13 * SECOND);
		wired_start_scheduler();
		wired_wait(is_late * SECOND);
		wired_server(0)->has_finished[0] = true;
		wired_wait(5 * SECOND);
		cr_expect_not(wired_server(1)->is_present[0]);
		ps_member_begin_leave(wired_worker(1)->member, &wired_worker(1)->request);
		cr_expect_eq(wired_finish(wired_worker(1)), 0, "%s", til_last_error());
		wired_wait(SECOND);
		cr_expect(wired_server(0)->has_ended && wired_server(1)->has_ended);
		wired_close();
	}
}

Test(recovery, servers_end_by_themselves_when_every_worker_has_left)
{
	form(1, 2, false, false);
	ps_member_begin_leave(wired_worker(0)->member, &wired_worker(0)->request);
	while (wired_server(0)->is_present[0] || wired_server(1)->is_present[0])
		wired_move(TIL_NEVER);
	wired_kill_scheduler();
	wired_wait(11 * SECOND);
	cr_expect(wired_server(0)->has_ended && wired_server(1)->has_ended);
}
