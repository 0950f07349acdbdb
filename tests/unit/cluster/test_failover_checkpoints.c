/* Checkpoints of a job with replicas, while servers are lost and shards move. */
#include "cluster/scheduler/disk.h"
#include "replicated.h"
#include <stdlib.h>
#include <unistd.h>

TestSuite(failover_checkpoints, .fini = rig_close);

static uint64_t number;

static void run(uint64_t every_ns)
{
	struct ps_scheduler_config config = replicated_config(1, 3);

	config.checkpoints = (struct ps_checkpoint_policy){"/saved", every_ns, 20 * SECOND, 2, .incremental = true};
	rig_run(&config);
	open_table(dense_spec("weights", 100, TIL_PS_ASYNC));
}

static void request(void)
{
	say(rig.workers[0], (struct ps_message){.type = PS_CHECKPOINT, .id = 5});
}

static void prepare(void)
{
	expect_disk(PS_DISK_PREPARE)->summary.number = ++number;
	finish_disk(0, "");
}

static void reach(void)
{
	say(rig.workers[0], (struct ps_message){.type = PS_REACHED, .id = expect(rig.workers[0], PS_ADVANCE)->id});
}

/* Returns whether the checkpoint is incremental. */
static bool cut_everywhere(void)
{
	bool has_parent = false;

	for (int rank = 0; rank < 3; rank++) {
		if (!rig.servers[rank]->peer)
			continue;
		has_parent = expect(rig.servers[rank], PS_CUT)->id;
		say(rig.servers[rank], (struct ps_message){.type = PS_CUT_DONE});
	}
	if (next_type(rig.workers[0]) == PS_RELEASE)
		expect(rig.workers[0], PS_RELEASE);
	return has_parent;
}

static void write_everywhere(void)
{
	for (int rank = 0; rank < 3; rank++)
		if (rig.servers[rank]->peer)
			send_receipts(rig.servers[rank], "receipt");
}

static void commit(void)
{
	expect_disk(PS_DISK_COMMIT);
	finish_disk(0, "");
	expect_text(rig.workers[0], PS_REPLY, 0, "");
}

static bool take_checkpoint(void)
{
	prepare();
	reach();
	bool has_parent = cut_everywhere();

	write_everywhere();
	commit();
	return has_parent;
}

Test(failover_checkpoints, one_that_loses_a_writer_is_taken_again_unseen)
{
	run(0);
	request();
	prepare();
	reach();
	cut_everywhere();
	hang_up(rig.servers[1]);
	write_everywhere();
	expect_disk(PS_DISK_DISCARD);
	finish_disk(0, "");
	settle();
	expect_nothing(rig.workers[0]);
	take_checkpoint();
	cr_expect_eq(ps_scheduler_checkpoint_stats(rig.scheduler)->failed, 0);
}

Test(failover_checkpoints, one_is_taken_again_if_a_server_that_has_written_dies_before_the_others_cut)
{
	run(0);
	request();
	prepare();
	reach();
	expect(rig.servers[1], PS_CUT);
	say(rig.servers[1], (struct ps_message){.type = PS_CUT_DONE});
	send_receipts(rig.servers[1], "receipt");
	hang_up(rig.servers[1]);
	cut_everywhere();
	send_receipts(rig.servers[0], "receipt");
	say(rig.servers[2], (struct ps_message){.type = PS_WRITTEN, .status = -EEXIST});
	expect_disk(PS_DISK_DISCARD);
	finish_disk(0, "");
	settle();
	expect_nothing(rig.workers[0]);
	take_checkpoint();
}

/* Does the waiting job in a real folder, and returns its checkpoint's number. */
static uint64_t use_disk(enum ps_disk_task task, const struct ps_checkpoint_policy *policy)
{
	struct ps_disk_job *job = expect_disk(task), real = *job;
	atomic_int lock = -1;

	real.policy = policy;
	ps_disk_job_run(&real, &lock);
	job->summary.number = real.summary.number;
	finish_disk(real.status, real.why);
	return real.summary.number;
}

Test(failover_checkpoints, no_number_that_a_lost_writer_may_hold_is_used_again)
{
	struct ps_checkpoint_policy policy = {.dir = "/tmp/tillite-numbers-XXXXXX"};
	uint64_t next;

	cr_assert(mkdtemp(policy.dir));
	run(0);
	request();
	cr_expect_eq(use_disk(PS_DISK_PREPARE, &policy), 1);
	reach();
	cut_everywhere();
	hang_up(rig.servers[1]);
	write_everywhere();
	use_disk(PS_DISK_DISCARD, &policy);
	settle();
	cr_expect_eq(use_disk(PS_DISK_PREPARE, &policy), 2);
	/* This one times out with no writer, and then another scheduler has only the folder to go by. */
	rig_wait(21 * SECOND);
	use_disk(PS_DISK_DISCARD, &policy);
	cr_expect(!ps_checkpoint_prepare(policy.dir, &next) && next == 3);
	ps_checkpoint_discard(policy.dir, next);
	cr_expect_eq(rmdir(policy.dir), 0, "an earlier folder was left behind");
}

Test(failover_checkpoints, the_cut_waits_until_the_servers_have_the_map_and_is_then_full)
{
	run(0);
	request();
	take_checkpoint();
	request();
	prepare();
	hang_up(rig.servers[1]);
	reach();
	expect_nothing(rig.servers[0]);
	settle();
	cr_expect_not(cut_everywhere(), "a promoted backup has no record of changes");
	write_everywhere();
	commit();
	request();
	cr_expect(take_checkpoint());
}

Test(failover_checkpoints, one_stands_if_the_lost_server_had_written_and_a_second_death_names_it)
{
	run(0);
	request();
	prepare();
	reach();
	cut_everywhere();
	send_receipts(rig.servers[1], "receipt");
	hang_up(rig.servers[1]);
	write_everywhere();
	settle();
	commit();
	request();
	cr_expect_not(take_checkpoint(), "a promoted backup has no record of changes");
	hang_up(rig.servers[0]);
	expect_text(rig.workers[0], PS_FAILED, -ECONNABORTED, "started again, the job resumes from checkpoint 2");
}

Test(failover_checkpoints, the_final_one_survives_a_death_at_its_cut)
{
	run(1000 * SECOND);
	say(rig.workers[0], (struct ps_message){.type = PS_LEAVE, .id = 1});
	settle();
	expect(rig.workers[0], PS_REPLY);
	prepare();
	hang_up(rig.servers[2]);
	cut_everywhere();
	write_everywhere();
	expect_disk(PS_DISK_DISCARD);
	finish_disk(0, "");
	settle();
	prepare();
	cut_everywhere();
	write_everywhere();
	expect_disk(PS_DISK_COMMIT);
	finish_disk(0, "");
	expect(rig.servers[0], PS_END);
}

Test(failover_checkpoints, one_that_lacks_a_shard_is_never_committed)
{
	run(0);
	request();
	prepare();
	reach();
	cut_everywhere();
	rig.servers[0]->map->shards[3].primary.host = 1;
	write_everywhere();
	expect_disk(PS_DISK_DISCARD);
	expect_text(rig.workers[0], PS_REPLY, -EPROTO, "no server has written shard 3");
}

Test(failover_checkpoints, no_shard_moves_during_one)
{
	run(0);
	request();
	add_server(PS_ANY_RANK);
	settle_and_copy();
	expect_share(3, 0, 0);
	expect_disk(PS_DISK_PREPARE);
	finish_disk(-EIO, "no disk");
	expect(rig.workers[0], PS_REPLY);
	settle_and_copy();
	expect_share(3, 1, 2);
}

Test(failover_checkpoints, the_cut_waits_for_a_handover_and_is_then_full)
{
	run(0);
	request();
	take_checkpoint();
	hang_up(rig.servers[0]);
	settle_and_copy();
	request();
	take_checkpoint();
	add_server(0);
	settle();
	uint32_t index = 0;

	while (!ps_is_successor(shard_at(index), 0))
		index++;
	for (int step = 0; step < 2; step++) {
		report(rig.servers[step ? shard_at(index)->primary.host : 0], index, shard_at(index)->successor_epoch,
		       step ? PS_BACKUP_CAUGHT_UP : PS_BACKUP_PREPARED);
		settle();
	}
	cr_assert(shard_at(index)->is_handing_over);
	request();
	prepare();
	reach();
	expect_nothing(rig.servers[0]);
	settle_and_copy();
	cr_expect_not(cut_everywhere(), "the new primary has no record of changes");
}
