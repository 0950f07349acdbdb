#include "replicated.h"

struct ps_scheduler_config replicated_config(uint32_t workers, uint32_t servers)
{
	struct ps_scheduler_config config = config_for(workers, servers);

	config.replicas = 2;
	config.max_readers = 2;
	return config;
}

void run_replicated(uint32_t workers, uint32_t servers)
{
	struct ps_scheduler_config config = replicated_config(workers, servers);

	rig_run(&config);
}

void report(struct node *node, uint32_t shard, uint32_t epoch, enum ps_shard_report what)
{
	say(node, (struct ps_message){.type = PS_SHARD_REPORT,
	                              .status = what,
	                              .rank = shard,
	                              .number = epoch,
	                              .body = "why",
	                              .bytes = 3});
}

static bool confirm_one(struct node *node)
{
	uint32_t type = next_type(node);

	if (type == PS_MAP)
		expect_map(node);
	else if (type == PS_PRESENCE || type == PS_MAKE_TABLE || type == PS_DROP_TABLE)
		expect(node, type);
	else
		return false;
	struct ps_message order = node->last;

	if (type == PS_MAP && order.id)
		say(node, (struct ps_message){.type = PS_MAP_SEEN, .number = node->map->epoch});
	else if (type == PS_PRESENCE && order.id)
		say(node, (struct ps_message){.type = PS_PRESENCE_SEEN, .role = order.role, .rank = order.rank});
	else if (type == PS_MAKE_TABLE || (type == PS_DROP_TABLE && order.status))
		say(node, (struct ps_message){.type = type == PS_MAKE_TABLE ? PS_TABLE_MADE : PS_TABLE_DROPPED,
		                              .number = order.number});
	return true;
}

void settle(void)
{
	for (bool has_acted = true; has_acted;) {
		has_acted = false;
		for (int i = 0; i < rig.node_count; i++)
			while (rig.nodes[i]->peer && !rig.nodes[i]->is_busy && confirm_one(rig.nodes[i]))
				has_acted = true;
	}
}

static void advance_backups(struct node *server)
{
	int host = server->welcome.membership.host;

	for (uint32_t index = 0; server->peer && index < server->map->count; index++) {
		const struct ps_partition *shard = &server->map->shards[index];

		if (shard->backup_state == PS_BACKUP_PREPARING && ps_is_backup(shard, host))
			report(server, index, shard->backup_epoch, PS_BACKUP_PREPARED);
		if (shard->backup_state == PS_BACKUP_COPYING && ps_is_primary(shard, host))
			report(server, index, shard->backup_epoch, PS_BACKUP_CAUGHT_UP);
		if (shard->successor_state == PS_BACKUP_PREPARING && ps_is_successor(shard, host))
			report(server, index, shard->successor_epoch, PS_BACKUP_PREPARED);
		if (shard->successor_state == PS_BACKUP_COPYING && ps_is_primary(shard, host))
			report(server, index, shard->successor_epoch, PS_BACKUP_CAUGHT_UP);
		if (shard->is_handing_over && ps_is_primary(shard, host))
			report(server, index, shard->primary_epoch, PS_PRIMARY_HANDED_OVER);
	}
}

void settle_and_copy(void)
{
	uint32_t epoch;

	settle();
	do {
		epoch = rig.workers[0]->map->epoch;
		cr_assert_lt(epoch, 1000, "the shards never come to rest");
		for (int i = 0; i < RIG_SERVERS; i++)
			if (rig.servers[i] && !rig.servers[i]->is_busy)
				advance_backups(rig.servers[i]);
		settle();
	} while (epoch != rig.workers[0]->map->epoch);
}

const struct ps_partition *shard_at(uint32_t index)
{
	return &rig.workers[0]->map->shards[index];
}

struct node *add_server(uint32_t rank)
{
	struct node *server = greet(hello_for(TIL_PS_SERVER, rank));

	rig.servers[expect_welcome(server)->server_rank] = server;
	say(server, (struct ps_message){.type = PS_START, .body = "new", .bytes = 3});
	expect_map(server);
	return server;
}

void expect_share(int server, uint32_t primaries, uint32_t backups)
{
	uint32_t has_primaries = 0, has_backups = 0;

	for (uint32_t index = 0; index < rig.workers[0]->map->count; index++) {
		cr_assert_eq(shard_at(index)->backup_state, PS_BACKUP_CURRENT, "shard %u is not safe", index);
		has_primaries += ps_is_primary(shard_at(index), server);
		has_backups += ps_is_backup(shard_at(index), server);
	}
	cr_assert(has_primaries == primaries && has_backups == backups, "server %d has %u primaries and %u backups",
	          server, has_primaries, has_backups);
}
