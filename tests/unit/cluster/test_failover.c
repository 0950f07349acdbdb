/* What the scheduler does when a server of a job with replicas dies, falls silent or is cut off. */
#include "replicated.h"

#include <criterion/redirect.h>

TestSuite(failover, .fini = rig_close);

static struct node *add_reader(void)
{
	struct node *reader = greet(hello_for(TIL_PS_READER, PS_ANY_RANK));

	expect_welcome(reader);
	say(reader, (struct ps_message){.type = PS_START});
	return reader;
}

Test(failover, a_job_starts_with_two_shards_for_each_lcore_and_all_backups_current)
{
	run_replicated(1, 3);
	cr_expect(rig.workers[0]->map->epoch == 1 && rig.workers[0]->map->count == 6);
	cr_expect(rig.servers[2]->welcome.membership.replicas == 2 && rig.servers[2]->welcome.membership.host == 2);
	for (int server = 0; server < 3; server++)
		expect_share(server, 2, 2);
	rig_wait(10 * SECOND);
	expect_nothing(rig.workers[0]);
}

Test(failover, a_process_that_does_not_fit_a_job_with_replicas_is_refused)
{
	struct ps_scheduler_config config = replicated_config(1, 2);
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, 0);

	rig_open(&config);
	greet(hello_for(TIL_PS_SCHEDULER, PS_ANY_RANK));
	hello.replicas = 1;
	expect_text(greet(hello), PS_REFUSED, -EINVAL, "it has `replicas` = 1 and the job has 2");
	expect_text(greet(hello_for(TIL_PS_WORKER | TIL_PS_SERVER, 0)), PS_REFUSED, -EINVAL, "one role");
}

static const char *log_of_start(const char *scheduler, const char *first, const char *second)
{
	struct ps_scheduler_config config = replicated_config(1, 2);
	const char *machines[] = {scheduler, first, second, "worker's"};
	static const unsigned roles[] = {TIL_PS_SCHEDULER, TIL_PS_SERVER, TIL_PS_SERVER, TIL_PS_WORKER};
	static char line[TIL_ERROR_MAX];

	rig_close();
	rig_open(&config);
	til_log_set_level(TIL_LOG_WARNING);
	for (int i = 0; i < 4; i++) {
		struct ps_control_hello hello = hello_for(roles[i], PS_ANY_RANK);

		snprintf(hello.machine, sizeof(hello.machine), "%s", machines[i]);
		greet(hello);
	}
	til_log(TIL_LOG_ERROR, "the end of the start on %s, %s and %s", scheduler, first, second);
	cr_assert(fgets(line, sizeof(line), cr_get_redirected_stderr()));
	if (!strstr(line, "the end of the start"))
		cr_assert(fgets((char[TIL_ERROR_MAX]){0}, TIL_ERROR_MAX, cr_get_redirected_stderr()));
	return line;
}

Test(failover, a_machine_whose_loss_would_end_the_job_is_warned_of, .init = cr_redirect_stderr)
{
	cr_expect(strstr(log_of_start("a", "b", "c"), "the end of the start"));
	cr_expect(strstr(log_of_start("a", "b", "a"), "the scheduler shares a host with server 1"));
	cr_expect(strstr(log_of_start("a", "a", "a"), "the scheduler shares a host with every server"));
	cr_expect(strstr(log_of_start("a", "b", "b"), "every server is on node7"));
}

Test(failover, backups_take_over_and_servers_hear_only_once_a_worker_has)
{
	run_replicated(2, 3);
	struct node *reader = add_reader();
	struct ps_partition before = *shard_at(0);

	settle();
	hang_up(rig.servers[0]);
	uint32_t epoch = expect_map(rig.workers[0])->epoch;

	cr_expect(shard_at(0)->primary.host == before.backup.host && shard_at(0)->primary_epoch > 1);
	cr_expect(shard_at(0)->backup_state == PS_BACKUP_PREPARING && shard_at(0)->backup.host != 0);
	cr_expect(!*rig.workers[0]->hosts[0].endpoint_address && *rig.workers[0]->hosts[1].endpoint_address);
	cr_expect_eq(expect_map(reader)->epoch, epoch);
	say(rig.workers[1], (struct ps_message){.type = PS_MAP_SEEN, .number = 1});
	expect_nothing(rig.servers[1]);
	say(rig.workers[1], (struct ps_message){.type = PS_MAP_SEEN, .number = epoch});
	cr_expect_eq(expect_map(rig.servers[1])->epoch, epoch);
	settle_and_copy();
	expect_share(1, 3, 3);
}

Test(failover, a_second_death_before_the_copy_ends_fails_the_job)
{
	run_replicated(1, 3);
	hang_up(rig.servers[0]);
	settle();
	hang_up(rig.servers[1]);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "server 1 (pid 102 on node7) died");
	cr_expect(strstr(rig.workers[0]->text, "both its copies are gone; the job has no checkpoint"));
}

Test(failover, the_last_server_carries_on_alone_and_the_job_ends_without_backups)
{
	run_replicated(1, 2);
	say(rig.servers[1], (struct ps_message){.type = PS_FAIL, .body = "interrupted", .bytes = 11});
	expect_text(rig.servers[1], PS_FAILED, -ECONNABORTED, "was dropped from the job: it failed: interrupted");
	settle_and_copy();
	for (uint32_t index = 0; index < 4; index++)
		cr_expect(shard_at(index)->primary.host == 0 && shard_at(index)->backup_state == PS_NO_BACKUP);
	say(rig.workers[0], (struct ps_message){.type = PS_LEAVE, .id = 1});
	settle();
	expect(rig.servers[0], PS_END);
}

Test(failover, a_silent_server_is_lost_after_the_failover_timeout_and_told_so)
{
	run_replicated(1, 3);
	rig_wait(SECOND);
	rig.servers[2]->silent = true;
	rig_wait(SECOND);
	expect_nothing(rig.workers[0]);
	rig_wait(200 * MILLISECOND);
	expect_text(rig.servers[2], PS_FAILED, -ECONNABORTED, "silent for 1 s (failover-timeout)");
	settle_and_copy();
	expect_share(2, 0, 0);
}

Test(failover, silence_is_borne_for_the_heartbeat_timeout_if_a_shard_would_be_lost)
{
	run_replicated(1, 2);
	hang_up(rig.servers[0]);
	settle();
	rig.servers[1]->silent = true;
	rig_wait(4 * SECOND);
	expect_nothing(rig.workers[0]);
	rig_wait(3 * SECOND);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "(heartbeat-timeout)");
}

/* It can send and not receive. Its reports would otherwise cost its shard the backup, and then the job. */
Test(failover, a_server_that_sends_reports_and_answers_no_probe_is_lost)
{
	run_replicated(1, 3);
	rig.servers[0]->silent = true;
	for (int turn = 0; turn < 3; turn++) {
		report(rig.servers[0], 0, 1, PS_BACKUP_UNREACHABLE);
		rig_wait(450 * MILLISECOND);
	}
	settle();
	cr_expect_neq(shard_at(0)->primary.host, 0);
}

Test(failover, no_server_is_lost_when_all_are_silent_for_a_while)
{
	run_replicated(1, 3);
	for (int silent = 1; silent >= 0; silent--) {
		for (int server = 0; server < 3; server++) {
			say(rig.servers[server], (struct ps_message){.type = PS_HEARTBEAT});
			rig.servers[server]->silent = silent;
		}
		rig_wait(3 * SECOND);
	}
	expect_nothing(rig.workers[0]);
}

Test(failover, a_server_may_die_at_any_stage_of_the_start)
{
	struct ps_scheduler_config config = replicated_config(1, 2);

	rig_open(&config);
	struct node *scheduler = greet(hello_for(TIL_PS_SCHEDULER, PS_ANY_RANK));

	hang_up(greet(hello_for(TIL_PS_SERVER, 0)));
	struct node *nodes[] = {scheduler, greet(hello_for(TIL_PS_WORKER, 0)), greet(hello_for(TIL_PS_SERVER, 0))};
	struct node *late = greet(hello_for(TIL_PS_SERVER, 1));

	for (int i = 0; i < 3; i++) {
		expect_welcome(nodes[i]);
		say(nodes[i], (struct ps_message){.type = PS_START, .body = "address", .bytes = 7});
	}
	hang_up(late);
	cr_expect_eq(expect_map(nodes[1])->shards[1].primary.host, 0);
}

Test(failover, nothing_goes_on_waiting_for_a_lost_server)
{
	run_replicated(2, 3);
	open_table(dense_spec("old", 100, TIL_PS_ASYNC));
	rig.servers[2]->is_busy = true;
	say(rig.workers[0], (struct ps_message){.type = PS_ASK_TO_DROP_TABLE, .id = 7});
	ask_for_table(rig.workers[0], dense_spec("new", 100, TIL_PS_ASYNC));
	say(rig.workers[1], (struct ps_message){.type = PS_LEAVE, .id = 9});
	struct node *reader = add_reader();

	for (int server = 0; server < 2; server++)
		say(rig.servers[server],
		    (struct ps_message){.type = PS_BARRIER, .role = TIL_PS_SERVER, .number = SECOND});
	settle();
	for (int i = 0; i < rig.node_count; i++)
		cr_assert(rig.nodes[i]->is_busy || !next_type(rig.nodes[i]), "node %d was answered early", i);
	hang_up(rig.servers[2]);
	cr_expect_eq(expect(rig.workers[0], PS_REPLY)->id, 7);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
	cr_expect_eq(expect(rig.workers[1], PS_REPLY)->id, 9);
	expect_text(rig.servers[0], PS_REPLY, 0, "");
	expect_map(reader);
}

/* Three reports, a second apart, from each of those that are given. */
static void complain(struct node *client, uint32_t unreachable_shard, int log_shard)
{
	for (int second = 0; second < 3; second++) {
		cr_assert_not(next_type(rig.workers[0]), "the scheduler acted after %d reports", second);
		if (second)
			rig_wait(SECOND);
		if (log_shard >= 0)
			report(rig.servers[shard_at((uint32_t)log_shard)->primary.host], (uint32_t)log_shard, 1,
			       PS_BACKUP_UNREACHABLE);
		if (client)
			report(client, unreachable_shard, 1, PS_PRIMARY_UNREACHABLE);
	}
}

Test(failover, a_server_that_a_worker_and_a_primary_cannot_reach_is_lost)
{
	run_replicated(1, 3);
	uint32_t cut_off = shard_at(0)->backup.host;

	complain(rig.workers[0], cut_off, 0);
	expect_text(rig.servers[cut_off], PS_FAILED, -ECONNABORTED, "is cut off");
	settle_and_copy();
	expect_share((int)cut_off, 0, 0);
}

Test(failover, a_server_whose_logs_with_two_others_are_broken_is_lost)
{
	run_replicated(1, 3);
	for (int second = 0; second < 3; second++) {
		rig_wait(SECOND);
		for (uint32_t shard = 0; shard < 6; shard++)
			if (ps_is_backup(shard_at(shard), 1))
				report(rig.servers[shard % 3], shard, 1, PS_BACKUP_UNREACHABLE);
	}
	expect_text(rig.servers[1], PS_FAILED, -ECONNABORTED, "is cut off");
}

Test(failover, a_broken_log_alone_costs_that_backup)
{
	run_replicated(1, 3);
	struct ps_partition before = *shard_at(0);

	complain(NULL, 0, 0);
	settle_and_copy();
	cr_expect(shard_at(0)->primary_epoch == 1 && shard_at(0)->backup_state == PS_BACKUP_CURRENT);
	cr_expect(shard_at(0)->backup.host != before.backup.host && rig.servers[before.backup.host]->peer);
}

Test(failover, a_lone_report_drops_a_reader_and_fails_a_workers_job)
{
	run_replicated(1, 3);
	struct node *reader = add_reader();

	settle();
	complain(reader, 1, -1);
	expect_text(reader, PS_FAILED, -ECONNABORTED, "cannot reach server 1");
	complain(rig.workers[0], 1, -1);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "cannot reach server 1");
}

Test(failover, brief_outages_and_reports_of_an_earlier_copy_do_not_count)
{
	run_replicated(1, 3);
	for (uint32_t second = 0; second < 12; second++) {
		report(rig.workers[0], second % 6, 1, PS_PRIMARY_UNREACHABLE);
		report(rig.workers[0], 0, 7, PS_PRIMARY_UNREACHABLE);
		report(rig.servers[0], 0, 7, PS_BACKUP_UNREACHABLE);
		rig_wait(SECOND);
	}
	expect_nothing(rig.workers[0]);
}
