#include "rig.h"

#include <stdlib.h>

TestSuite(tables, .fini = rig_close);

static void run(void)
{
	struct ps_scheduler_config config = config_for(2, 2);

	rig_run(&config);
}

static void answer_order(int server, int status, const char *why)
{
	uint64_t id = expect(rig.servers[server], PS_MAKE_TABLE)->number;

	say(rig.servers[server],
	    (struct ps_message){
	            .type = PS_TABLE_MADE, .number = id, .status = status, .body = why, .bytes = strlen(why)});
}

static void resume_with_two_tables(void)
{
	struct ps_scheduler_config config = config_for(2, 1);

	strcpy(config.checkpoints.dir, "/saved");
	rig_gather(&config);
	struct ps_checkpoint_summary *summary = &expect_disk(PS_DISK_FIND_NEWEST)->summary;

	*summary = (struct ps_checkpoint_summary){.number = 7, .step = 70, .worker_count = 1, .table_count = 2};
	summary->positions = calloc(1, sizeof(*summary->positions));
	summary->positions[0] = (struct ps_position){strdup("epoch 3"), 8};
	summary->tables = calloc(2, sizeof(*summary->tables));
	summary->tables[0] = dense_spec("bias", 10, TIL_PS_SYNC);
	summary->tables[1] = dense_spec("weights", 100, TIL_PS_SYNC);
	finish_disk(1, "");
	rig_start();
}

Test(tables, every_opener_waits_for_every_host_and_gets_the_same_id)
{
	run();
	open_table(dense_spec("bias", 10, TIL_PS_SYNC));
	ask_for_table(rig.workers[0], dense_spec("weights", 100, TIL_PS_SYNC));
	answer_order(0, 0, "");
	ask_for_table(rig.workers[1], dense_spec("weights", 100, TIL_PS_SYNC));
	expect_nothing(rig.workers[0]);
	answer_order(1, 0, "");
	cr_expect_eq(expect(rig.workers[0], PS_REPLY)->number, 1);
	cr_expect_eq(expect(rig.workers[1], PS_REPLY)->number, 1);
	expect_nothing(rig.servers[0]);
}

Test(tables, workers_that_disagree_are_both_named)
{
	run();
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	ask_for_table(rig.workers[1], dense_spec("weights", 101, TIL_PS_SYNC));
	expect_text(rig.workers[1], PS_REPLY, -EEXIST, "worker 0");
	cr_expect(strstr(rig.workers[1]->text, "worker 1") && strstr(rig.workers[1]->text, "101"), "%s",
	          rig.workers[1]->text);
}

Test(tables, one_that_no_host_can_make_fails_its_opener_alone_and_frees_its_name)
{
	run();
	ask_for_table(rig.workers[0], dense_spec("weights", 1000, TIL_PS_SYNC));
	answer_order(1, -ENOMEM, "no memory");
	answer_order(0, -ENOMEM, "no memory");
	expect_text(rig.workers[0], PS_REPLY, -ENOMEM,
	            "server 1 (pid 101 on node7) cannot make table \"weights\": no memory");
	open_table(dense_spec("weights", 10, TIL_PS_SYNC));
}

Test(tables, one_that_only_some_hosts_can_make_is_dropped_and_fails_its_opener_alone)
{
	run();
	ask_for_table(rig.workers[0], dense_spec("weights", 1000, TIL_PS_SYNC));
	answer_order(0, 0, "");
	answer_order(1, -ENOMEM, "no memory");
	expect_text(rig.workers[0], PS_REPLY, -ENOMEM, "cannot make table \"weights\"");
	expect_nothing(rig.workers[1]);
	for (int server = 0; server < 2; server++)
		cr_expect_eq(expect(rig.servers[server], PS_DROP_TABLE)->number, 0);
	open_table(dense_spec("weights", 10, TIL_PS_SYNC));
}

Test(tables, a_slow_host_is_named)
{
	run();
	ask_for_table(rig.workers[0], dense_spec("weights", 1000, TIL_PS_SYNC));
	answer_order(0, 0, "");
	rig_wait(100 * SECOND);
	expect_text(rig.workers[0], PS_REPLY, -ETIMEDOUT, "for server 1 to make table \"weights\"");
}

Test(tables, a_resumed_job_gets_its_positions_and_may_change_what_is_not_stored)
{
	struct ps_table_spec spec = dense_spec("weights", 100, TIL_PS_ASYNC), requested;

	resume_with_two_tables();
	cr_expect(rig.servers[0]->welcome.membership.restored_number == 7);
	cr_expect_str_eq((char *)rig.workers[0]->welcome.position, "epoch 3");
	cr_expect_str_eq((char *)rig.workers[1]->welcome.position, "epoch 3", "the checkpoint had only worker 0");

	ask_for_table(rig.workers[1], dense_spec("weights", 99, TIL_PS_SYNC));
	expect_text(rig.workers[1], PS_REPLY, -EEXIST, "the checkpoint");
	ask_for_table(rig.workers[0], spec);
	struct ps_codec codec = ps_codec_reading(expect(rig.servers[0], PS_MAKE_TABLE));

	cr_expect(ps_code_spec(&codec, &requested) && requested.options.consistency == TIL_PS_ASYNC);
	rig_wait(1000 * SECOND);
	say(rig.servers[0], (struct ps_message){.type = PS_TABLE_MADE, .status = 1});
	expect_text(rig.workers[0], PS_REPLY, 1, "");
}

Test(tables, a_saved_table_that_nobody_opened_is_loaded_before_the_next_cut)
{
	resume_with_two_tables();
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	say(rig.workers[0], (struct ps_message){.type = PS_CHECKPOINT, .id = 1});
	expect_text(rig.servers[0], PS_MAKE_TABLE, 1, "bias");
	expect_nothing(rig.servers[0]);
}

Test(tables, one_that_a_cut_has_loaded_keeps_its_saved_options_and_the_error_says_why)
{
	struct ps_table_spec saved = dense_spec("bias", 10, TIL_PS_SYNC), changed = saved;

	changed.options.optimizer.learning_rate += 1;
	resume_with_two_tables();
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	say(rig.workers[0], (struct ps_message){.type = PS_CHECKPOINT, .id = 1});
	answer_order(0, 1, "");
	ask_for_table(rig.workers[0], changed);
	expect_text(rig.workers[0], PS_REPLY, -EEXIST, "before the resumed job's first checkpoint");
	ask_for_table(rig.workers[0], saved);
	expect_text(rig.workers[0], PS_REPLY, 1, "");
	ask_for_table(rig.workers[1], changed);
	expect_text(rig.workers[1], PS_REPLY, -EEXIST, "worker 0 has learning_rate");
}

Test(tables, a_drop_waits_for_every_host_and_frees_the_name_for_a_table_that_is_not_restored)
{
	resume_with_two_tables();
	open_table(dense_spec("weights", 100, TIL_PS_SYNC));
	for (int worker = 0; worker < 2; worker++)
		say(rig.workers[worker], (struct ps_message){.type = PS_ASK_TO_DROP_TABLE, .id = 2});
	expect_text(rig.servers[0], PS_DROP_TABLE, 1, "");
	expect_nothing(rig.servers[0]);
	expect_nothing(rig.workers[0]);
	say(rig.servers[0], (struct ps_message){.type = PS_TABLE_DROPPED});
	for (int worker = 0; worker < 2; worker++)
		expect_text(rig.workers[worker], PS_REPLY, 0, "");
	ask_for_table(rig.workers[0], dense_spec("weights", 7, TIL_PS_SYNC));
	expect_text(rig.servers[0], PS_MAKE_TABLE, 0, "weights");
}

Test(tables, dropped_ones_count_towards_the_limit_and_the_error_says_so)
{
	struct ps_scheduler_config config = config_for(1, 1);

	rig_run(&config);
	for (uint64_t id = 0; id < PS_MAX_TABLES; id++) {
		open_table(dense_spec("weights", 1, TIL_PS_SYNC));
		say(rig.workers[0], (struct ps_message){.type = PS_ASK_TO_DROP_TABLE, .id = 1, .number = id});
		expect(rig.servers[0], PS_DROP_TABLE);
		say(rig.servers[0], (struct ps_message){.type = PS_TABLE_DROPPED, .number = id});
		expect(rig.workers[0], PS_REPLY);
	}
	ask_for_table(rig.workers[0], dense_spec("weights", 1, TIL_PS_SYNC));
	expect_text(rig.workers[0], PS_REPLY, -ENOSPC, "65536 tables, dropped ones included");
}

Test(tables, a_damaged_checkpoint_ends_the_job_rather_than_start_it_afresh)
{
	resume_with_two_tables();
	ask_for_table(rig.workers[0], dense_spec("bias", 10, TIL_PS_SYNC));
	answer_order(0, -EBADMSG, "wrong checksum");
	expect_text(rig.workers[1], PS_FAILED, -ECONNABORTED, "cannot restore table \"bias\": wrong checksum");
}
