/* New backups, and servers that join a running job. */
#include "replicated.h"

TestSuite(backups, .fini = rig_close);

static void report_backup(int server, uint32_t shard, enum ps_shard_report what)
{
	report(rig.servers[server], shard, shard_at(shard)->backup_epoch, what);
	settle();
}

/* Server 0 of two is replaced, and has been asked to prepare a backup of every shard. */
static void replace_server_0(void)
{
	run_replicated(1, 2);
	hang_up(rig.servers[0]);
	add_server(PS_ANY_RANK);
	settle();
	cr_assert(ps_is_backup(shard_at(0), 0) && shard_at(0)->backup_state == PS_BACKUP_PREPARING);
}

Test(backups, each_step_needs_the_report_of_the_right_server_about_the_right_copy)
{
	replace_server_0();
	report_backup(1, 0, PS_BACKUP_PREPARED);
	report_backup(1, 0, PS_BACKUP_CAUGHT_UP);
	report(rig.servers[0], 0, 1, PS_BACKUP_PREPARED);
	expect_nothing(rig.workers[0]);
	cr_assert_eq(shard_at(0)->backup_state, PS_BACKUP_PREPARING);
	report_backup(0, 0, PS_BACKUP_PREPARED);
	report_backup(0, 0, PS_BACKUP_CAUGHT_UP);
	cr_assert_eq(shard_at(0)->backup_state, PS_BACKUP_COPYING);
	report_backup(1, 0, PS_BACKUP_CAUGHT_UP);
	cr_assert_eq(shard_at(0)->backup_state, PS_BACKUP_CURRENT);
}

Test(backups, copying_does_not_begin_while_a_table_is_made_or_dropped)
{
	replace_server_0();
	for (uint32_t shard = 0; shard < 2; shard++) {
		rig.servers[1]->is_busy = true;
		if (shard)
			say(rig.workers[0], (struct ps_message){.type = PS_ASK_TO_DROP_TABLE});
		else
			ask_for_table(rig.workers[0], dense_spec("weights", 100, TIL_PS_ASYNC));
		report_backup(0, shard, PS_BACKUP_PREPARED);
		cr_assert_eq(shard_at(shard)->backup_state, PS_BACKUP_PREPARING);
		rig.servers[1]->is_busy = false;
		settle();
		expect(rig.workers[0], PS_REPLY);
		settle();
		cr_assert_eq(shard_at(shard)->backup_state, PS_BACKUP_COPYING);
	}
}

Test(backups, one_that_fails_is_tried_again_after_ever_longer)
{
	replace_server_0();
	for (uint64_t wait_ns = SECOND; wait_ns <= 4 * SECOND; wait_ns *= 2) {
		report_backup(0, 0, PS_BACKUP_FAILED);
		rig_wait(wait_ns - 200 * MILLISECOND);
		settle();
		cr_assert_eq(shard_at(0)->backup_state, PS_NO_BACKUP);
		rig_wait(400 * MILLISECOND);
		settle();
		cr_assert_eq(shard_at(0)->backup_state, PS_BACKUP_PREPARING);
	}
	settle_and_copy();
	expect_share(0, 0, 4);
	rig_wait(40 * SECOND);
	settle_and_copy();
	expect_share(0, 2, 2);
}

Test(backups, a_job_outlives_each_of_its_servers_in_turn)
{
	run_replicated(1, 3);
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	for (int rank = 0; rank < 3; rank++) {
		hang_up(rig.servers[rank]);
		const struct ps_membership *info = &add_server(PS_ANY_RANK)->welcome.membership;

		cr_assert(info->server_rank == rank && info->replacement && info->incarnation);
		settle_and_copy();
		cr_assert_eq(rig.workers[0]->hosts[rank].incarnation, info->incarnation);
		for (int server = 0; server < 3; server++)
			expect_share(server, 2, 2);
	}
}

Test(backups, a_new_server_gets_its_share_one_shard_at_a_time)
{
	run_replicated(1, 2);
	expect_text(greet(hello_for(TIL_PS_SERVER, 1)), PS_REFUSED, -EAGAIN, "held by server 1");
	expect_text(greet(hello_for(TIL_PS_SERVER, 64)), PS_REFUSED, -EINVAL, "room for 64 servers");
	cr_assert_not(add_server(5)->welcome.membership.replacement);
	settle();
	int successors = 0;

	for (uint32_t index = 0; index < 4; index++)
		successors += ps_is_successor(shard_at(index), 5);
	cr_assert_eq(successors, 1);
	expect_share(5, 0, 0);
	settle_and_copy();
	expect_share(5, 1, 1);
}

Test(backups, a_server_cannot_join_from_where_the_job_has_no_port)
{
	struct ps_scheduler_config config = replicated_config(1, 2);
	struct ps_control_hello hello = hello_for(TIL_PS_SERVER, PS_ANY_RANK);

	rig_gather(&config);
	for (int i = 0; i < rig.node_count; i++)
		say(rig.nodes[i], (struct ps_message){.type = PS_START, .status = 1});
	strcpy(hello.machine, "another");
	expect_text(greet(hello), PS_REFUSED, -ENETUNREACH, "set `interface`");
}

static void expect_presence(struct node *server, unsigned role, uint32_t rank, enum ps_presence presence,
                            int incarnation)
{
	const struct ps_message *news = expect(server, PS_PRESENCE);

	cr_assert(news->role == role && news->rank == rank && news->number == presence && news->status == incarnation);
}

Test(backups, a_new_server_is_told_of_the_workers_readers_and_tables)
{
	struct ps_scheduler_config config = replicated_config(2, 2);

	config.elastic = true;
	rig_run(&config);
	open_table(dense_spec("dropped", 100, TIL_PS_ASYNC));
	open_table(dense_spec("kept", 100, TIL_PS_ASYNC));
	say(rig.workers[0], (struct ps_message){.type = PS_ASK_TO_DROP_TABLE});
	settle();
	expect(rig.workers[0], PS_REPLY);
	hang_up(rig.workers[1]);
	settle();
	for (int i = 0; i < 2; i++) {
		struct node *client = greet(hello_for(i ? TIL_PS_READER : TIL_PS_WORKER, PS_ANY_RANK));

		expect_welcome(client);
		say(client, (struct ps_message){.type = PS_START});
		settle();
	}
	ask_for_table(rig.workers[0], dense_spec("under way", 100, TIL_PS_ASYNC));
	struct node *server = add_server(PS_ANY_RANK);

	expect_presence(server, TIL_PS_WORKER, 1, PS_WORKER_DIED, 0);
	expect_presence(server, TIL_PS_WORKER, 1, PS_WORKER_JOINED, 1);
	expect_presence(server, TIL_PS_READER, 0, PS_WORKER_JOINED, 1);
	for (uint32_t id = 1; id < 3; id++)
		cr_assert(expect(server, PS_MAKE_TABLE)->number == id && !server->last.status);
	say(server, (struct ps_message){.type = PS_TABLE_MADE, .number = 1});
	settle();
	expect_nothing(rig.workers[0]);
	say(server, (struct ps_message){.type = PS_TABLE_MADE, .number = 2});
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}

Test(backups, a_new_server_that_cannot_make_an_old_table_is_dropped_alone)
{
	run_replicated(1, 2);
	open_table(dense_spec("weights", 100, TIL_PS_ASYNC));
	struct node *server = add_server(PS_ANY_RANK);

	expect(server, PS_MAKE_TABLE);
	expect_map(server);
	say(server, (struct ps_message){.type = PS_TABLE_MADE, .status = -ENOMEM, .body = "no memory", .bytes = 9});
	expect_text(server, PS_FAILED, -ECONNABORTED, "cannot make the job's tables: no memory");
	settle_and_copy();
	expect_share(0, 2, 2);
}
