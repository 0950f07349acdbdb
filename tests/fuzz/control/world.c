/* What well-behaved nodes make of the scheduler's messages. */
#include "world.h"

#include <stdlib.h>

static void owe_receipts(struct node *node)
{
	const struct ps_partition_map *map = node->peer->scheduler->map;
	struct ps_bytes body = {0};

	for (uint32_t shard = 0; shard < map->count; shard++) {
		const char *receipt = ps_is_primary(&map->shards[shard], node->peer->host) ? "r" : "";

		ps_bytes_append(&body, receipt, strlen(receipt) + 1);
	}
	ps_message_put_body(&node->owed, (struct ps_message){.type = PS_WRITTEN}, &body);
}

static void owe_report(struct node *node, uint32_t shard, uint32_t epoch, enum ps_shard_report report)
{
	ps_message_put(&node->owed,
	               &(struct ps_message){.type = PS_SHARD_REPORT, .status = report, .rank = shard, .number = epoch});
}

/* Every map is well formed, and that of a running job has copies only on lcores that exist. */
static void read_map(struct node *node, const struct ps_message *message, bool may_be_false)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_host *hosts = calloc(message->rank, sizeof(*hosts));
	struct ps_partition_map *map;

	for (uint32_t rank = 0; rank < message->rank; rank++)
		ps_code_host(&codec, &hosts[rank]);
	if (!ps_code_map(&codec, &map, message->rank))
		abort();
	if (message->id)
		ps_message_put(&node->owed, &(struct ps_message){.type = PS_MAP_SEEN, .number = map->epoch});
	for (uint32_t index = 0; !may_be_false && index < map->count; index++) {
		const struct ps_partition *shard = &map->shards[index];

		if (shard->primary.lcore >= hosts[shard->primary.host].lcores ||
		    (shard->backup_state && shard->backup.lcore >= hosts[shard->backup.host].lcores) ||
		    (shard->successor_state && shard->successor.lcore >= hosts[shard->successor.host].lcores))
			abort();
		if (ps_bytes_size(&node->owed) > MOST_OWED * PS_HEADER_BYTES)
			continue;
		if (shard->backup_state == PS_BACKUP_PREPARING && ps_is_backup(shard, node->peer->host))
			owe_report(node, index, shard->backup_epoch, PS_BACKUP_PREPARED);
		if (shard->backup_state == PS_BACKUP_COPYING && ps_is_primary(shard, node->peer->host))
			owe_report(node, index, shard->backup_epoch, PS_BACKUP_CAUGHT_UP);
		if (shard->successor_state == PS_BACKUP_PREPARING && ps_is_successor(shard, node->peer->host))
			owe_report(node, index, shard->successor_epoch, PS_BACKUP_PREPARED);
		if (shard->successor_state == PS_BACKUP_COPYING && ps_is_primary(shard, node->peer->host))
			owe_report(node, index, shard->successor_epoch, PS_BACKUP_CAUGHT_UP);
		if (shard->is_handing_over && ps_is_primary(shard, node->peer->host))
			owe_report(node, index, shard->primary_epoch, PS_PRIMARY_HANDED_OVER);
	}
	free(hosts);
	free(map);
}

static void owe_answer(struct node *node, const struct ps_message *order)
{
	struct ps_message answer = {.id = order->id, .role = order->role, .rank = order->rank, .number = order->number};
	static const enum ps_message_type answers[PS_MESSAGE_TYPES] = {
	        [PS_WELCOME] = PS_START,           [PS_PRESENCE] = PS_PRESENCE_SEEN,
	        [PS_MAKE_TABLE] = PS_TABLE_MADE,   [PS_HOLD] = PS_HELD,
	        [PS_ADVANCE] = PS_REACHED,         [PS_CUT] = PS_CUT_DONE,
	        [PS_REJOINED] = PS_OLD_TASKS_DONE,
	};

	answer.type = answers[order->type];
	if (!answer.type || (order->type == PS_REJOINED && node->peer->host < 0) ||
	    (order->type == PS_PRESENCE && !order->id) || ps_bytes_size(&node->owed) > MOST_OWED * PS_HEADER_BYTES)
		return;
	ps_message_put(&node->owed, &answer);
	if (order->type == PS_CUT)
		owe_receipts(node);
}

static void keep(struct node *node, const struct ps_message *message)
{
	struct ps_message copy = *message;

	node->hello = node->peer->hello;
	if (copy.type == PS_MAP)
		ps_bytes_free(&node->kept[PS_MAP]);
	if (copy.type == PS_MAKE_TABLE)
		copy.id = PS_TABLE_IS_MADE;
	if (copy.type == PS_WELCOME || copy.type == PS_MAP || copy.type == PS_MAKE_TABLE ||
	    (copy.type == PS_PRESENCE && copy.role != TIL_PS_SERVER))
		ps_message_put(&node->kept[copy.type], &copy);
}

void forget(struct node *node)
{
	ps_bytes_free(&node->owed);
	for (int type = 0; type < PS_MESSAGE_TYPES; type++)
		ps_bytes_free(&node->kept[type]);
}

void hang_up(struct world *world, struct node *node)
{
	if (node->peer)
		ps_scheduler_lose(world->scheduler, node->peer, world->now_ns);
	node->peer = NULL;
	forget(node);
}

/* Whatever it was told, the scheduler sends only whole messages and never asks to be woken in the past. */
void collect_output(struct world *world)
{
	struct ps_message message;

	if (ps_scheduler_tick(world->scheduler, world->now_ns) <= world->now_ns)
		abort();
	for (struct node *node; (node = ps_scheduler_take_pending(world->scheduler));) {
		struct ps_bytes *out = ps_control_peer_output(node->peer);

		while (ps_bytes_size(out)) {
			if (ps_message_peek(out, PS_MAX_MAIL, &message) != 1)
				abort();
			if (message.type == PS_MAP)
				read_map(node, &message, world->has_lied || ps_scheduler_is_over(world->scheduler));
			owe_answer(node, &message);
			keep(node, &message);
			ps_bytes_consume(out, PS_HEADER_BYTES + message.bytes);
		}
		if (ps_control_peer_is_closing(node->peer))
			hang_up(world, node);
	}
}
