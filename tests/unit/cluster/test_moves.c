/* Planned moves of primaries and backups, and servers that are drained. */
#include "replicated.h"

TestSuite(moves, .fini = rig_close);

static struct node *ask_to_drain(uint32_t rank, uint32_t process, const char *token)
{
	struct ps_control_hello hello = hello_for(TIL_PS_READER, PS_ANY_RANK);
	struct node *client = connect_node();
	struct ps_bytes body = {0};

	snprintf(hello.token, sizeof(hello.token), "%s", token);
	ps_code_hello(&(struct ps_codec){.out = &body}, &hello);
	say(client,
	    (struct ps_message){PS_DRAIN, PS_CONTROL_MAGIC, 0, process, rank, PS_CONTROL_VERSION, body.data, body.end});
	ps_bytes_free(&body);
	cr_assert_null(client->peer, "the connection is kept");
	return client;
}

Test(moves, a_drained_server_ends_and_the_next_holder_of_its_rank_is_left_alone)
{
	run_replicated(1, 3);
	struct node *client = ask_to_drain(1, 0, ""), *server = rig.servers[1];

	expect_text(client, PS_REPLY, -EINPROGRESS, "server 1");
	settle();
	expect_text(ask_to_drain(1, client->last.role, ""), PS_REPLY, -EINPROGRESS, "server 1");
	settle_and_copy();
	expect_share(1, 0, 0);
	while (next_type(server) == PS_MAP)
		expect_map(server);
	expect(server, PS_END);
	cr_expect(!server->peer && !*rig.workers[0]->hosts[1].endpoint_address);
	add_server(1);
	expect_text(ask_to_drain(1, client->last.role, ""), PS_REPLY, 0, "");
	settle_and_copy();
	expect_share(1, 2, 2);
}

Test(moves, a_drained_server_stays_until_the_servers_may_hear_that_it_holds_nothing)
{
	run_replicated(1, 3);
	ask_to_drain(1, 0, "");
	for (settle(); rig.servers[1]->peer; settle()) {
		for (uint32_t index = 0; index < rig.workers[0]->map->count; index++) {
			const struct ps_partition *shard = shard_at(index);

			if (shard->is_handing_over)
				report(rig.servers[shard->primary.host], index, shard->primary_epoch,
				       PS_PRIMARY_HANDED_OVER);
			if (shard->successor_state == PS_BACKUP_PREPARING)
				report(rig.servers[shard->successor.host], index, shard->successor_epoch,
				       PS_BACKUP_PREPARED);
			if (shard->successor_state != PS_BACKUP_COPYING)
				continue;
			report(rig.servers[shard->primary.host], index, shard->successor_epoch, PS_BACKUP_CAUGHT_UP);
			cr_assert(rig.servers[1]->peer, "it has left before a worker confirmed the map");
		}
	}
	expect_share(1, 0, 0);
}

Test(moves, each_refusal_of_a_drain_names_its_cause)
{
	run_replicated(1, 3);
	expect_text(ask_to_drain(0, 0, "guess"), PS_REPLY, -EACCES, "`token`");
	expect_text(ask_to_drain(3, 0, ""), PS_REPLY, -ENOENT, "no server 3");
	expect_nothing(rig.workers[0]);
	ask_to_drain(0, 0, "");
	expect_text(ask_to_drain(1, 0, ""), PS_REPLY, -EBUSY, "fewer than 2 servers would stay");
	rig_close();
	struct ps_scheduler_config config = config_for(1, 3);

	rig_run(&config);
	expect_text(ask_to_drain(0, 0, ""), PS_REPLY, -EINVAL, "`replicas` = 2");
}

Test(moves, a_drain_is_called_off_when_a_loss_leaves_too_few_servers)
{
	run_replicated(1, 3);
	ask_to_drain(0, 0, "");
	settle();
	hang_up(rig.servers[2]);
	settle_and_copy();
	cr_assert(rig.servers[0]->peer && shard_at(0)->backup_state == PS_BACKUP_CURRENT);
	expect_text(ask_to_drain(0, 0, ""), PS_REPLY, -EBUSY, "fewer than 2");
}

/* Shard 0 has its primary on server 0, which is drained, and its backup on server 1. */
static void begin_handover(void)
{
	run_replicated(1, 3);
	ask_to_drain(0, 0, "");
	settle();
	cr_assert(shard_at(0)->is_handing_over && shard_at(0)->backup.host == 1);
}

/* Then the backup, now on server 0, gets a successor on server 2. */
static void begin_succession(void)
{
	begin_handover();
	report(rig.servers[0], 0, 1, PS_PRIMARY_HANDED_OVER);
	settle();
	cr_assert(ps_is_successor(shard_at(0), 2));
	report(rig.servers[2], 0, shard_at(0)->successor_epoch, PS_BACKUP_PREPARED);
	settle();
	cr_assert_eq(shard_at(0)->successor_state, PS_BACKUP_COPYING);
}

Test(moves, a_primary_changes_places_with_its_backup_and_the_servers_hear_at_once)
{
	begin_handover();
	report(rig.servers[1], 0, 1, PS_PRIMARY_HANDED_OVER);
	expect_nothing(rig.workers[0]);
	report(rig.servers[0], 0, 1, PS_PRIMARY_HANDED_OVER);
	const struct ps_partition *shard = expect_map(rig.servers[1])->shards;

	cr_expect(shard->primary.host == 1 && shard->backup.host == 0 && shard->backup_state == PS_BACKUP_CURRENT);
	cr_expect(shard->primary_epoch > 1 && shard->backup_epoch > 1 && !shard->is_handing_over);
}

Test(moves, a_successor_replaces_the_backup_only_when_it_has_caught_up)
{
	begin_succession();
	uint32_t epoch = shard_at(0)->successor_epoch;

	cr_assert(shard_at(0)->backup.host == 0 && shard_at(0)->backup_state == PS_BACKUP_CURRENT);
	report(rig.servers[1], 0, epoch, PS_BACKUP_CAUGHT_UP);
	expect_nothing(rig.servers[1]);
	settle();
	cr_expect(shard_at(0)->backup.host == 2 && shard_at(0)->backup_epoch == epoch);
	cr_expect(shard_at(0)->backup_state == PS_BACKUP_CURRENT && shard_at(0)->successor_state == PS_NO_BACKUP);
}

Test(moves, any_server_may_die_during_either_kind)
{
	for (int scene = 0; scene < 6; scene++) {
		(scene < 3 ? begin_handover : begin_succession)();
		hang_up(rig.servers[scene % 3]);
		settle_and_copy();
		expect_share(scene % 3, 0, 0);
		expect_share((scene + 1) % 3, 3, 3);
		rig_close();
	}
}

Test(moves, a_handover_that_loses_its_backup_or_takes_too_long_ends_with_a_new_epoch)
{
	for (int is_slow = 0; is_slow < 2; is_slow++) {
		begin_handover();
		for (int second = 0; is_slow && second < 5; second++) {
			report(rig.workers[0], 0, 1, PS_PRIMARY_UNREACHABLE);
			rig_wait(SECOND);
		}
		if (!is_slow)
			hang_up(rig.servers[1]);
		settle();
		cr_expect(shard_at(0)->primary.host == 0 && shard_at(0)->primary_epoch > 1 &&
		          !shard_at(0)->is_handing_over);
		rig_close();
	}
}

Test(moves, a_successor_that_fails_or_cannot_be_reached_is_dropped_alone)
{
	for (int has_failed = 0; has_failed < 2; has_failed++) {
		begin_succession();
		struct ps_partition before = *shard_at(0);

		for (int second = 0; second < (has_failed ? 1 : 3); second++) {
			rig_wait(SECOND);
			report(rig.servers[has_failed ? 2 : 1], 0, before.successor_epoch,
			       has_failed ? PS_BACKUP_FAILED : PS_BACKUP_UNREACHABLE);
		}
		settle();
		cr_expect(shard_at(0)->successor_state == PS_NO_BACKUP &&
		          shard_at(0)->backup_epoch == before.backup_epoch);
		rig_close();
	}
}
