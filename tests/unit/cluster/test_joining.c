#include "rig.h"

TestSuite(joining, .fini = rig_close);

static struct node *open_with_server(struct ps_scheduler_config config)
{
	struct ps_control_hello hello = hello_for(TIL_PS_SERVER, 0);

	rig_open(&config);
	memcpy(hello.token, config.token, sizeof(hello.token));
	return greet(hello);
}

Test(joining, asked_ranks_are_kept_and_shards_follow_server_ranks)
{
	struct ps_scheduler_config config = config_for(3, 2);
	struct ps_control_hello wide = hello_for(TIL_PS_SERVER, PS_ANY_RANK);

	wide.lcores = 4;
	rig_open(&config);
	struct node *first_server = greet(wide), *early = greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK));
	struct node *zero = greet(hello_for(TIL_PS_WORKER, 0)), *late = greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK));
	const struct ps_membership *second = expect_welcome(greet(hello_for(TIL_PS_SERVER, PS_ANY_RANK)));

	cr_expect_eq(expect_welcome(zero)->worker_rank, 0);
	cr_expect_eq(expect_welcome(early)->worker_rank, 1);
	cr_expect_eq(expect_welcome(late)->worker_rank, 2);
	cr_expect_eq(expect_welcome(first_server)->server_rank, 0, "the scheduler's host is server 0");
	cr_expect(second->host == 1 && second->lcores == 1 && zero->map->count == 5);
	cr_expect(ps_shard_at(zero->map, 0, 3) == 3 && ps_shard_at(zero->map, 1, 0) == 4);
	cr_expect(second->one_host && second->busy_threads_on_host == 8);
}

Test(joining, with_no_server_each_worker_hosts_a_shard)
{
	struct ps_scheduler_config config = config_for(3, 0);

	rig_gather(&config);
	const struct ps_membership *info = expect_welcome(rig.workers[2]);

	cr_expect(info->host == 2 && info->lcores == 1 && info->server_rank == -1);
	cr_expect(rig.workers[2]->map->count == 3 && ps_shard_at(rig.workers[2]->map, 2, 0) == 2);
}

Test(joining, another_network_namespace_is_another_host_with_the_same_cores)
{
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, 0);
	struct node *server = open_with_server(config_for(1, 1));

	hello.network = 2;
	greet(hello);
	cr_expect_not(expect_welcome(server)->one_host);
	cr_expect(server->welcome.one_machine && server->welcome.membership.busy_threads_on_host == 2);
}

Test(joining, a_server_learns_the_worker_count_from_the_first_worker)
{
	struct node *server = open_with_server(config_for(PS_ANY_RANK, 1));
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, PS_ANY_RANK);

	hello.workers = 2;
	greet(hello);
	hello.workers = 3;
	expect_text(greet(hello), PS_REFUSED, -EINVAL, "expects 3 workers and the job has 2");
	hello.workers = 2;
	greet(hello);
	cr_expect_eq(expect_welcome(server)->worker_count, 2);
}

Test(joining, one_process_may_stand_for_two_workers)
{
	struct node *server = open_with_server(config_for(2, 1));

	say(greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK)), (struct ps_message){.type = PS_LOGICAL_WORKERS, .number = 2});
	cr_expect_eq(expect_welcome(server)->worker_count, 1, "ranks count processes");
}

Test(joining, each_refusal_names_its_cause_and_spares_the_job)
{
	struct ps_scheduler_config config = config_for(2, 1);

	strcpy(config.token, "secret");
	struct node *server = open_with_server(config), *stranger = connect_node();
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, 0);

	say(stranger,
	    (struct ps_message){.type = PS_HELLO, .id = PS_CONTROL_MAGIC, .number = 99, .body = "?", .bytes = 1});
	expect_text(stranger, PS_REFUSED, -EPROTONOSUPPORT, "control protocol version 99");
	expect_text(greet(hello), PS_REFUSED, -EACCES, "token");
	strcpy(hello.token, "secrets");
	expect_text(greet(hello), PS_REFUSED, -EACCES, "token");
	strcpy(hello.token, "secret");
	greet(hello);
	expect_text(greet(hello), PS_REFUSED, -EEXIST, "taken by worker 0 (pid");
	hello.rank = 2;
	expect_text(greet(hello), PS_REFUSED, -EINVAL, "rank 2 is out of range");
	hello.rank = 1;
	hello.servers = 3;
	expect_text(greet(hello), PS_REFUSED, -EINVAL, "expects 3 servers and the job has 1");
	hello.servers = 1;
	greet(hello);
	expect_welcome(server);
	expect_text(greet(hello), PS_REFUSED, -EBUSY, "`elastic`");
	expect_nothing(server);
}

Test(joining, a_stranger_that_talks_nonsense_or_nothing_is_dropped)
{
	static const char http[] = "GET /metrics HTTP/1.1\r\nHost: node7\r\n\r\n";
	struct node *server = open_with_server(config_for(1, 1)), *browser = connect_node(), *mute = connect_node();

	mute->silent = true;
	say_bytes(browser, http, sizeof(http));
	cr_expect_null(browser->peer);
	rig_wait(7 * SECOND);
	cr_expect_null(mute->peer);
	greet(hello_for(TIL_PS_WORKER, 0));
	expect_welcome(server);
}

Test(joining, only_a_token_lets_a_worker_choose_where_checkpoints_go)
{
	struct ps_scheduler_config config = config_for(1, 1);
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, 0);

	strcpy(hello.checkpoints.dir, "/saved");
	open_with_server(config);
	expect_text(greet(hello), PS_REFUSED, -EINVAL, "set it on server 0");
	rig_close();
	strcpy(config.token, strcpy(hello.token, "secret"));
	open_with_server(config);
	greet(hello);
	cr_expect_str_eq(expect_disk(PS_DISK_FIND_NEWEST)->policy->dir, "/saved");
}

Test(joining, those_who_never_come_are_named)
{
	struct node *server = open_with_server(config_for(5, 2));

	struct node *worker = greet(hello_for(TIL_PS_WORKER, 1));

	expect(server, PS_ACCEPTED);
	expect(worker, PS_ACCEPTED);
	rig_wait(59 * SECOND);
	expect_text(worker, PS_NOTICE, 0, "still waiting for workers 0, 2-4 and server 1");
	expect_nothing(worker);
	expect_nothing(server);
	rig_wait(SECOND);
	expect_text(server, PS_FAILED, -ETIMEDOUT, "workers 0, 2-4 and server 1 did not join within 60 s");
}

Test(joining, without_ranks_the_missing_are_counted)
{
	struct node *server = open_with_server(config_for(3, 1));

	greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK));
	expect(server, PS_ACCEPTED);
	rig_wait(60 * SECOND);
	expect_text(server, PS_FAILED, -ETIMEDOUT, "2 of the 3 workers did not join");
}

Test(joining, a_node_that_gives_up_waiting_frees_its_rank_but_a_death_ends_the_job)
{
	struct node *server = open_with_server(config_for(2, 1)), *impatient = greet(hello_for(TIL_PS_WORKER, 1));

	expect(server, PS_ACCEPTED);
	say(impatient, (struct ps_message){.type = PS_GOODBYE});
	hang_up(impatient);
	expect_nothing(server);
	hang_up(greet(hello_for(TIL_PS_WORKER, 1)));
	expect_text(server, PS_FAILED, -ECONNABORTED, "worker 1 (pid 102 on node7) died");
}

Test(joining, a_node_that_never_opens_its_port_is_named)
{
	struct ps_scheduler_config config = config_for(1, 1);

	rig_gather(&config);
	expect_welcome(rig.workers[0]);
	say(rig.workers[0], (struct ps_message){.type = PS_START});
	rig_wait(60 * SECOND);
	expect_text(rig.workers[0], PS_FAILED, -ETIMEDOUT, "server 0 joined but opened no port");
}

Test(joining, a_node_of_the_next_job_is_told_to_try_again)
{
	struct ps_scheduler_config config = config_for(2, 1);

	rig_run(&config);
	leave(1);
	expect_text(greet(hello_for(TIL_PS_WORKER, 1)), PS_REFUSED, -EAGAIN, "earlier job");
}

Test(joining, a_thousand_workers_meet_and_pass_a_barrier)
{
	struct ps_scheduler_config config = config_for(1024, 4);

	rig_run(&config);
	for (int rank = 0; rank < 1024; rank++)
		say(rig.workers[rank],
		    (struct ps_message){.type = PS_BARRIER, .role = TIL_PS_WORKER, .number = SECOND});
	for (int rank = 0; rank < 1024; rank++)
		expect_text(rig.workers[rank], PS_REPLY, 0, "");
}
