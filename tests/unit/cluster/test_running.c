#include "rig.h"

TestSuite(running, .fini = rig_close);

static void run(uint32_t workers, uint32_t servers, bool elastic)
{
	struct ps_scheduler_config config = config_for(workers, servers);

	config.elastic = elastic;
	rig_run(&config);
}

static void enter(struct node *node, unsigned roles, unsigned calls, uint64_t timeout_ns)
{
	say(node, (struct ps_message){.type = PS_BARRIER, .id = 9, .role = roles, .rank = calls, .number = timeout_ns});
}

Test(running, the_job_ends_when_the_hosts_have_seen_the_last_worker_leave)
{
	run(2, 1, false);
	leave(0);
	hang_up(rig.workers[0]);
	say(rig.workers[1], (struct ps_message){.type = PS_LEAVE, .id = 1});
	expect(rig.workers[1], PS_PRESENCE);
	expect_nothing(rig.workers[1]);
	expect(rig.servers[0], PS_PRESENCE);
	say(rig.servers[0], (struct ps_message){.type = PS_PRESENCE_SEEN, .rank = 1});
	expect_text(rig.workers[1], PS_REPLY, 0, "");
	expect(rig.servers[0], PS_END);
}

Test(running, a_worker_that_has_left_is_still_needed_for_its_shard)
{
	run(2, 0, false);
	leave(1);
	say(rig.workers[1], (struct ps_message){.type = PS_GOODBYE});
	hang_up(rig.workers[1]);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "worker 1 (pid 101 on node7) was closed before");
}

Test(running, the_first_cause_of_a_failure_is_the_one_that_everyone_hears)
{
	run(2, 1, false);
	say(rig.workers[1], (struct ps_message){.type = PS_FAIL, .body = "out of data", .bytes = 11});
	hang_up(rig.workers[0]);
	expect_text(rig.servers[0], PS_FAILED, -ECONNABORTED,
	            "worker 1 (pid 102 on node7) stopped the job: out of data");
	expect_nothing(rig.servers[0]);
}

Test(running, a_malformed_message_is_blamed_on_its_sender)
{
	run(2, 1, false);
	say(rig.workers[1], (struct ps_message){.type = PS_MAIL, .role = TIL_PS_SERVER, .rank = 1});
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED,
	            "worker 1 (pid 102 on node7) sent the scheduler a malformed");
}

Test(running, a_silent_node_is_found_by_heartbeats)
{
	run(2, 1, false);
	rig_wait(100 * SECOND);
	rig.workers[1]->silent = true;
	rig_wait(5 * SECOND);
	expect_nothing(rig.workers[0]);
	rig_wait(SECOND);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "worker 1 (pid 102 on node7) has been silent for 5 s");
}

Test(running, a_scheduler_that_was_itself_stalled_accuses_nobody)
{
	run(2, 1, false);
	rig.now_ns += 3600 * SECOND;
	rig_wait(10 * SECOND);
	expect_nothing(rig.workers[0]);
}

Test(running, a_slow_barrier_says_whom_it_waits_for_and_then_times_out)
{
	run(4, 1, false);
	enter(rig.workers[2], TIL_PS_WORKER, 0, 25 * SECOND);
	rig_wait(10 * SECOND);
	expect_text(rig.workers[2], PS_NOTICE, 0, "has waited 10 s for workers 0, 1, 3");
	enter(rig.workers[0], TIL_PS_WORKER, 0, 25 * SECOND);
	rig_wait(15 * SECOND);
	expect_text(rig.workers[2], PS_REPLY, -ETIMEDOUT, "waited 25 s for workers 1, 3");
	expect_text(rig.workers[0], PS_REPLY, -ETIMEDOUT, "for workers 1, 3");
}

Test(running, a_server_may_wait_quietly_in_a_barrier_for_the_whole_job)
{
	run(1, 1, false);
	enter(rig.servers[0], TIL_PS_WORKER | TIL_PS_SERVER, 0, TIL_NEVER);
	rig_wait(1000 * SECOND);
	enter(rig.workers[0], TIL_PS_WORKER | TIL_PS_SERVER, 0, TIL_NEVER);
	expect_text(rig.servers[0], PS_REPLY, 0, "");
}

Test(running, a_barrier_that_needs_a_leaver_fails_at_once)
{
	run(3, 1, false);
	enter(rig.workers[0], TIL_PS_WORKER, 0, TIL_NEVER);
	leave(2);
	expect_text(rig.workers[0], PS_REPLY, -EPIPE, "worker 2 (pid 103 on node7) has left");
	enter(rig.workers[0], TIL_PS_WORKER, 2, TIL_NEVER);
	enter(rig.workers[1], TIL_PS_WORKER, 2, TIL_NEVER);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}

Test(running, a_withdrawn_call_does_not_count)
{
	run(2, 1, false);
	enter(rig.workers[0], TIL_PS_WORKER, 0, TIL_NEVER);
	say(rig.workers[0], (struct ps_message){.type = PS_WITHDRAW, .id = 9});
	enter(rig.workers[1], TIL_PS_WORKER, 0, TIL_NEVER);
	expect_nothing(rig.workers[1]);
}

Test(running, a_barrier_refuses_an_outsider_and_another_count)
{
	run(3, 1, false);
	enter(rig.servers[0], TIL_PS_WORKER, 0, TIL_NEVER);
	expect_text(rig.servers[0], PS_REPLY, -EINVAL, "none of the barrier's roles");
	enter(rig.workers[0], TIL_PS_WORKER, 0, TIL_NEVER);
	enter(rig.workers[1], TIL_PS_WORKER, 2, TIL_NEVER);
	expect_text(rig.workers[1], PS_REPLY, -EINVAL, "worker 0 (pid 101 on node7) waits in this barrier for 3 calls");
}

Test(running, an_elastic_job_goes_on_and_a_newcomer_takes_the_dead_rank_and_its_position)
{
	run(3, 1, true);
	say(rig.workers[1], (struct ps_message){.type = PS_REACHED, .number = 5, .body = "line 500", .bytes = 9});
	enter(rig.workers[0], TIL_PS_WORKER, 0, TIL_NEVER);
	enter(rig.workers[2], TIL_PS_WORKER, 0, TIL_NEVER);
	hang_up(rig.workers[1]);
	expect_text(greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK)), PS_REFUSED, -EAGAIN, "being vacated");
	confirm_presence(1, PS_WORKER_DIED);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
	expect_text(rig.workers[2], PS_REPLY, 0, "");

	struct node *newcomer = greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK));
	const struct ps_membership *info = expect_welcome(newcomer);

	cr_expect(info->worker_rank == 1 && info->replacement);
	cr_expect_str_eq((char *)newcomer->welcome.position, "line 500");
	say(newcomer, (struct ps_message){.type = PS_START});
	expect(newcomer, PS_PRESENCE);
	confirm_presence(1, PS_WORKER_JOINED);
	expect(newcomer, PS_MAP);

	info = expect_welcome(greet(hello_for(TIL_PS_WORKER, PS_ANY_RANK)));
	cr_expect(info->worker_rank == 3 && !info->replacement, "the job grows");
}

Test(running, an_elastic_job_fails_with_a_server_or_its_last_worker)
{
	run(1, 2, true);
	hang_up(rig.servers[1]);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "server 1 (pid 101 on node7) died");
	rig_close();
	run(1, 1, true);
	hang_up(rig.workers[0]);
	expect_text(rig.servers[0], PS_FAILED, -ECONNABORTED, "it was the last worker");
}
