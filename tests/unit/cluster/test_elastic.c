/* An elastic job drops a worker alone, whatever phase the job is in. */
#include "rig.h"

TestSuite(elastic, .fini = rig_close);

static struct ps_scheduler_config elastic_config(uint32_t workers)
{
	struct ps_scheduler_config config = config_for(workers, 1);

	config.elastic = true;
	return config;
}

static void run(uint32_t workers)
{
	struct ps_scheduler_config config = elastic_config(workers);

	rig_run(&config);
}

static struct node *open_with_server(uint32_t workers)
{
	struct ps_scheduler_config config = elastic_config(workers);

	rig_open(&config);
	return greet(hello_for(TIL_PS_SERVER, 0));
}

static void fail(struct node *node, bool aborts)
{
	say(node, (struct ps_message){.type = PS_FAIL, .status = aborts, .body = "no data", .bytes = 7});
}

static void expect_start_without_worker_1(struct node *server, struct node *worker)
{
	cr_expect_eq(expect_welcome(server)->worker_count, 2);
	cr_expect_eq(expect_welcome(worker)->worker_rank, 0);
	say(server, (struct ps_message){.type = PS_START});
	say(worker, (struct ps_message){.type = PS_START});
	confirm_presence(1, PS_WORKER_DIED);
	expect(worker, PS_MAP);
	cr_expect(expect_welcome(greet(hello_for(TIL_PS_WORKER, 1)))->replacement);
}

Test(elastic, a_worker_that_fails_is_dropped_and_one_that_aborts_ends_the_job)
{
	run(3);
	fail(rig.workers[1], false);
	expect_text(rig.workers[1], PS_FAILED, -ECONNABORTED, "was dropped from the job: it failed: no data");
	confirm_presence(1, PS_WORKER_DIED);
	fail(rig.workers[2], true);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "worker 2 (pid 103 on node7) stopped the job: no data");
}

Test(elastic, a_host_has_a_worker_dropped_but_never_its_replacement)
{
	const struct ps_message drop = {.type = PS_DROP, .rank = 1, .body = "no ACK", .bytes = 6};

	run(2);
	say(rig.servers[0], drop);
	expect_text(rig.workers[1], PS_FAILED, -ECONNABORTED, "stopped answering: no ACK");
	expect_text(greet(hello_for(TIL_PS_WORKER, 1)), PS_REFUSED, -EAGAIN, "held by");
	say(rig.servers[0], drop);
	confirm_presence(1, PS_WORKER_DIED);
	struct node *replacement = greet(hello_for(TIL_PS_WORKER, 1));

	cr_expect_eq(expect_welcome(replacement)->incarnation, 1);
	say(replacement, (struct ps_message){.type = PS_START});
	cr_expect_eq(expect(rig.servers[0], PS_PRESENCE)->status, 1, "the hosts expect that incarnation");
}

Test(elastic, the_job_starts_without_a_worker_that_died_waiting_for_the_others)
{
	struct node *server = open_with_server(2);

	hang_up(greet(hello_for(TIL_PS_WORKER, 1)));
	expect_start_without_worker_1(server, greet(hello_for(TIL_PS_WORKER, 0)));
}

Test(elastic, a_worker_that_is_back_before_the_start_is_an_initial_member)
{
	open_with_server(2);
	hang_up(greet(hello_for(TIL_PS_WORKER, 1)));
	struct node *again = greet(hello_for(TIL_PS_WORKER, 1));

	cr_expect_not(expect_welcome(greet(hello_for(TIL_PS_WORKER, 0)))->replacement);
	cr_expect_not(expect_welcome(again)->replacement);
}

Test(elastic, the_job_starts_at_its_join_timeout_without_a_worker_that_never_came)
{
	struct ps_scheduler_config config = elastic_config(2);

	config.slow_warning_ns = TIL_NEVER;
	rig_open(&config);
	struct node *server = greet(hello_for(TIL_PS_SERVER, 0)), *worker = greet(hello_for(TIL_PS_WORKER, 0));

	rig_wait(60 * SECOND);
	expect_start_without_worker_1(server, worker);
}

Test(elastic, a_worker_with_a_short_join_timeout_gives_up_alone)
{
	struct node *server = open_with_server(2);
	struct ps_control_hello hello = hello_for(TIL_PS_WORKER, 1);

	hello.join_timeout_ns = SECOND;
	struct node *impatient = greet(hello);

	rig_wait(SECOND);
	expect(impatient, PS_ACCEPTED);
	expect_text(impatient, PS_FAILED, -ETIMEDOUT, "worker 0 did not join within 1 s");
	expect_start_without_worker_1(server, greet(hello_for(TIL_PS_WORKER, 0)));
}

Test(elastic, a_worker_that_opens_no_port_is_dropped_at_the_start_and_later)
{
	struct ps_scheduler_config config = elastic_config(2);

	rig_gather(&config);
	for (int i = 0; i < 3; i++)
		expect_welcome(rig.nodes[i]);
	say(rig.servers[0], (struct ps_message){.type = PS_START});
	say(rig.workers[0], (struct ps_message){.type = PS_START});
	rig_wait(60 * SECOND);
	expect_text(rig.workers[1], PS_FAILED, -ECONNABORTED, "opened no port");
	confirm_presence(1, PS_WORKER_DIED);
	expect(rig.workers[0], PS_MAP);
	struct node *newcomer = greet(hello_for(TIL_PS_WORKER, 1));

	expect_welcome(newcomer);
	rig_wait(61 * SECOND);
	expect_text(newcomer, PS_FAILED, -ECONNABORTED, "opened no port");
	expect_nothing(rig.workers[0]);
}

Test(elastic, the_death_of_the_last_worker_spares_one_that_is_joining)
{
	run(1);
	struct node *newcomer = greet(hello_for(TIL_PS_WORKER, 1));

	expect_welcome(newcomer);
	hang_up(rig.workers[0]);
	expect(rig.servers[0], PS_PRESENCE);
	say(rig.servers[0], (struct ps_message){.type = PS_PRESENCE_SEEN});
	expect_nothing(rig.servers[0]);
	hang_up(newcomer);
	expect_text(rig.servers[0], PS_FAILED, -ECONNABORTED, "it was the last worker");
}

Test(elastic, one_workers_timeout_leaves_the_others_in_the_barrier)
{
	struct ps_message barrier = {.type = PS_BARRIER, .role = TIL_PS_WORKER, .number = 8 * SECOND};

	run(3);
	say(rig.workers[0], barrier);
	barrier.number = SECOND;
	say(rig.workers[1], barrier);
	rig_wait(2 * SECOND);
	expect_text(rig.workers[1], PS_REPLY, -ETIMEDOUT, "for worker 2");
	expect_nothing(rig.workers[0]);
	say(rig.workers[1], barrier);
	say(rig.workers[2], barrier);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}

/* As ps-lite asks: a call from each of the job's workers, and no timeout. */
static void enter_barrier_of(uint32_t calls, struct node *node)
{
	say(node, (struct ps_message){.type = PS_BARRIER, .role = TIL_PS_WORKER, .rank = calls, .number = TIL_NEVER});
}

static void lose(uint32_t rank)
{
	hang_up(rig.workers[rank]);
	confirm_presence(rank, PS_WORKER_DIED);
}

Test(elastic, a_barrier_of_all_workers_waits_for_a_replacement_until_the_join_timeout)
{
	run(3);
	lose(2);
	enter_barrier_of(3, rig.workers[0]);
	enter_barrier_of(3, rig.workers[1]);
	rig_wait(59 * SECOND);
	expect_nothing(rig.workers[1]);
	rig_wait(5 * SECOND);
	expect_text(rig.workers[1], PS_REPLY, 0, "");

	enter_barrier_of(3, rig.workers[1]);
	expect_nothing(rig.workers[1]);
	enter_barrier_of(3, rig.workers[0]);
	expect_text(rig.workers[1], PS_REPLY, 0, "");
}

Test(elastic, a_barrier_of_all_workers_does_not_wait_for_one_that_has_left)
{
	run(2);
	enter_barrier_of(2, rig.workers[0]);
	leave(1);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}

Test(elastic, the_launcher_may_give_up_on_a_worker_before_its_death_is_noticed)
{
	run(2);
	enter_barrier_of(2, rig.workers[0]);
	ps_scheduler_give_up_on(rig.scheduler, 1, rig.now_ns);
	lose(1);
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}
