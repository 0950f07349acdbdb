/* Readers, and a job that serves checkpoints, as the scheduler sees them. */
#include "rig.h"

#include <stdlib.h>

TestSuite(readers, .fini = rig_close);

static struct ps_scheduler_config config_with_readers(uint32_t readers)
{
	struct ps_scheduler_config config = config_for(1, 2);

	config.max_readers = readers;
	return config;
}

static void expect_presence(struct node *server, uint32_t rank, enum ps_presence presence)
{
	const struct ps_message *message = expect(server, PS_PRESENCE);

	cr_assert(message->role == TIL_PS_READER && message->rank == rank && message->number == presence);
}

static struct node *start_reader(uint32_t rank)
{
	struct node *reader = greet(hello_for(TIL_PS_READER, PS_ANY_RANK));

	cr_assert_eq(expect_welcome(reader)->reader_rank, rank);
	say(reader, (struct ps_message){.type = PS_START});
	for (int server = 0; server < rig.server_count; server++)
		expect_presence(rig.servers[server], rank, PS_WORKER_JOINED);
	return reader;
}

static void confirm(int server, uint32_t rank)
{
	say(rig.servers[server], (struct ps_message){.type = PS_PRESENCE_SEEN, .role = TIL_PS_READER, .rank = rank});
}

static struct node *add_reader(uint32_t rank)
{
	struct node *reader = start_reader(rank);

	for (int server = 0; server < rig.server_count; server++) {
		expect_nothing(reader);
		confirm(server, rank);
	}
	expect(reader, PS_MAP);
	return reader;
}

static void expect_gone(uint32_t rank)
{
	for (int server = 0; server < rig.server_count; server++) {
		expect_presence(rig.servers[server], rank, PS_WORKER_LEFT);
		expect_nothing(rig.servers[server]);
	}
	expect_nothing(rig.workers[0]);
}

Test(readers, one_that_falls_silent_aborts_or_breaks_the_protocol_is_dropped_alone)
{
	struct ps_scheduler_config config = config_with_readers(1);

	rig_run(&config);

	struct node *reader = add_reader(0);

	reader->silent = true;
	rig_wait(2 * config.heartbeat_timeout_ns);
	expect_text(reader, PS_FAILED, -ECONNABORTED, "was dropped from the job: it has been silent");
	expect_gone(0);
	say(add_reader(0), (struct ps_message){.type = PS_FAIL, .status = 1});
	expect_gone(0);
	say(add_reader(0), (struct ps_message){.type = PS_BARRIER, .id = 1, .role = TIL_PS_WORKER});
	expect_gone(0);
}

Test(readers, a_rank_is_reused_only_once_every_host_has_answered_for_its_last_holder)
{
	struct ps_scheduler_config config = config_with_readers(1);

	rig_run(&config);
	hang_up(start_reader(0));
	expect_gone(0);
	confirm(0, 0);
	expect_text(greet(hello_for(TIL_PS_READER, PS_ANY_RANK)), PS_REFUSED, -EAGAIN, "at most 1 readers");
	confirm(1, 0);
	cr_expect_eq(add_reader(0)->welcome.membership.incarnation, 2);
	expect_text(greet(hello_for(TIL_PS_READER, PS_ANY_RANK)), PS_REFUSED, -EBUSY, "raise `max-readers`");
}

static void run_serving(void)
{
	struct ps_scheduler_config config = config_with_readers(1);

	config.workers = 0;
	strcpy(config.served_dir, "/saved");
	rig_open(&config);
	for (uint32_t rank = 0; rank < 2; rank++) {
		struct ps_control_hello hello = hello_for(TIL_PS_SERVER, rank);

		hello.serves_checkpoints = true;
		rig.servers[rig.server_count++] = greet(hello);
	}
	for (int server = 0; server < 2; server++) {
		expect_welcome(rig.servers[server]);
		say(rig.servers[server], (struct ps_message){.type = PS_START});
	}
	for (int server = 0; server < 2; server++)
		expect(rig.servers[server], PS_MAP);
}

/* The folder offers a checkpoint with one table. Server 1 answers the order to load it with @status. */
static void offer(uint64_t number, uint64_t length, int status)
{
	rig_wait(SECOND);

	struct ps_disk_job *job = expect_disk(PS_DISK_FOLLOW);

	job->summary = (struct ps_checkpoint_summary){.number = number, .table_count = 1};
	job->summary.tables = malloc(sizeof(*job->summary.tables));
	*job->summary.tables = dense_spec("weights", length, TIL_PS_ASYNC);
	finish_disk(1, "");
	for (int server = 0; server < 2; server++) {
		cr_assert_eq(expect(rig.servers[server], PS_LOAD)->number, number);
		expect_nothing(rig.servers[server]);
		say(rig.servers[server], (struct ps_message){.type = PS_LOAD_DONE, .status = server ? status : 0});
	}
	for (int server = 0; server < 2; server++) {
		cr_assert_eq(expect(rig.servers[server], PS_SWITCH)->status, !status);
		say(rig.servers[server], (struct ps_message){.type = PS_LOAD_DONE});
	}
}

static const struct ps_message *find_weights(struct node *reader)
{
	say(reader, (struct ps_message){.type = PS_FIND_TABLE, .id = 1, .body = "weights", .bytes = 7});
	return expect(reader, PS_REPLY);
}

Test(readers, servers_switch_only_if_all_have_loaded_and_a_table_keeps_its_id_while_its_shape_stays)
{
	run_serving();

	struct node *reader = add_reader(0);

	cr_expect_eq(find_weights(reader)->status, -EAGAIN);
	offer(1, 10, 0);
	cr_expect(!find_weights(reader)->status && reader->last.number == 0);
	offer(2, 20, -ENOMEM);
	offer(3, 10, 0);
	cr_expect(!find_weights(reader)->status && reader->last.number == 0);
	offer(4, 20, 0);
	cr_expect(!find_weights(reader)->status && reader->last.number == 1);
}
