/*
 * Merges the views of the nodes that rejoin, each of which has missed some of the last scheduler's messages. Of two
 * accounts the later is always known: maps have epochs, workers have incarnations, and barriers have numbers.
 */
#include "cluster/scheduler/recovery.h"

#include "protocol/placement.h"
#include <errno.h>
#include <stdlib.h>

/* The job is not lost by this: the nodes go on, and wait for another scheduler. */
static bool fail_for_memory(struct ps_scheduler *scheduler)
{
	ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler has no memory to take over the running job");
	return true;
}

static bool is_sound(const struct ps_membership *job)
{
	return job->worker_count <= job->worker_capacity && job->worker_capacity <= PS_MAX_WORKERS &&
	       job->server_count && job->server_count <= job->host_capacity && job->host_capacity <= PS_MAX_SERVERS &&
	       job->reader_capacity <= PS_MAX_READERS;
}

/* Until a node brings a MAP, the job is as it was when it was formed. It takes ownership of @map. */
static bool take_shape(struct ps_scheduler *scheduler, const struct ps_control_welcome *welcome,
                       struct ps_partition_map *map)
{
	const struct ps_membership *job = &welcome->membership;
	struct ps_recovery *recovery = scheduler->recovery;

	recovery->job = *welcome;
	recovery->has_shape = true;
	scheduler->map = map;
	scheduler->workers = calloc(job->worker_capacity + 1, sizeof(*scheduler->workers));
	scheduler->servers = calloc(job->host_capacity + 1, sizeof(struct ps_control_peer *));
	scheduler->readers =
	        calloc(til_max(job->reader_capacity, scheduler->config.max_readers) + 1, sizeof(*scheduler->readers));
	recovery->hosts = calloc(job->host_capacity, sizeof(*recovery->hosts));
	recovery->news = calloc(job->worker_capacity + 1, sizeof(*recovery->news));
	if (!scheduler->workers || !scheduler->servers || !scheduler->readers || !recovery->hosts || !recovery->news)
		return false;
	scheduler->worker_count = job->worker_count;
	scheduler->worker_capacity = job->worker_capacity;
	scheduler->host_capacity = job->host_capacity;
	for (uint32_t rank = 0; rank < job->worker_capacity; rank++) {
		scheduler->workers[rank].state = rank < job->worker_count ? PS_SLOT_TAKEN : PS_SLOT_EMPTY;
		snprintf(scheduler->workers[rank].name, PS_NAME_SIZE, "worker %u", rank);
	}
	for (uint32_t index = 0; index < map->count; index++) {
		const struct ps_partition *shard = &map->shards[index];

		recovery->hosts[shard->primary.host].lcores = 1;
		if (shard->backup_state != PS_NO_BACKUP)
			recovery->hosts[shard->backup.host].lcores = 1;
	}
	for (uint32_t rank = 0; rank < job->host_capacity; rank++) {
		snprintf(recovery->hosts[rank].name, sizeof(recovery->hosts[rank].name), "server %u", rank);
		if (recovery->hosts[rank].lcores || rank < job->server_count)
			scheduler->host_count = rank + 1;
	}
	return true;
}

/* A server is given a worker's position and state as that worker goes, so they are later than the worker's own. */
static bool is_newest(uint64_t *age, const struct ps_control_peer *from, uint32_t incarnation)
{
	uint64_t own_age = 2 * (uint64_t)incarnation + 1 + (from->hello.roles == TIL_PS_SERVER);

	*age = til_max(*age, own_age);
	return *age == own_age;
}

static bool set_position(struct ps_scheduler *scheduler, const struct ps_message *message)
{
	struct ps_worker_slot *slot = &scheduler->workers[message->rank];

	slot->step = message->number;
	return ps_position_set(&slot->position, message->body, message->bytes);
}

static bool set_state(struct ps_scheduler *scheduler, const struct ps_message *message)
{
	struct ps_state **latest = &scheduler->recovery->latest_state;

	if (!*latest || (*latest)->bytes != message->bytes ||
	    memcmp((*latest)->data, message->body, message->bytes) != 0) {
		ps_state_assign(latest, NULL);
		if (message->bytes && !(*latest = ps_state_new(message->body, message->bytes)))
			return false;
	}
	ps_state_assign(&scheduler->workers[message->rank].attached, *latest);
	return true;
}

static bool on_kept(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	bool is_state = message->type == PS_KEPT_STATE;

	if (message->rank >= scheduler->worker_capacity || (!is_state && message->bytes > TIL_PS_POSITION_MAX))
		return false;
	struct ps_worker_news *news = &scheduler->recovery->news[message->rank];

	if (!is_newest(is_state ? &news->state_age : &news->position_age, peer, (uint32_t)message->status))
		return true;
	return (is_state ? set_state : set_position)(scheduler, message) || fail_for_memory(scheduler);
}

bool ps_recovery_progress(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                          const struct ps_message *message)
{
	if (!scheduler->recovery || peer->worker_rank < 0 || message->rank != (uint32_t)peer->worker_rank)
		return false;
	bool is_good = on_kept(scheduler, peer, message);

	ps_state_assign(&scheduler->recovery->latest_state, NULL);
	peer->has_attached |= message->type == PS_KEPT_STATE;
	scheduler->checkpointer.has_states |= peer->has_attached;
	return is_good;
}

static bool on_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_recovery *recovery = scheduler->recovery;
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_control_welcome welcome = {0};
	const struct ps_membership *own = &welcome.membership;
	struct ps_partition_map *map;

	if (!ps_code_welcome(&codec, &welcome) || !is_sound(own) || !ps_code_map(&codec, &map, own->host_capacity))
		return false;
	if (recovery->has_shape)
		free(map);
	else if (!take_shape(scheduler, &welcome, map))
		return fail_for_memory(scheduler);
	recovery->has_restored_states |= own->has_restored_state;
	/* A worker's position is the one that it resumed from, unless a later message of its view has a newer one. */
	return peer->hello.roles != TIL_PS_WORKER || !own->restored_position_bytes ||
	       on_kept(scheduler, peer,
	               &(struct ps_message){.type = PS_KEPT_POSITION,
	                                    .status = (int32_t)peer->returner->incarnation,
	                                    .rank = peer->returner->rank,
	                                    .number = own->restored_step,
	                                    .body = welcome.position,
	                                    .bytes = own->restored_position_bytes});
}

static bool on_map(struct ps_scheduler *scheduler, const struct ps_message *message)
{
	struct ps_recovery *recovery = scheduler->recovery;
	struct ps_codec codec = ps_codec_reading(message), hosts = codec;
	struct ps_partition_map *map;

	if (message->rank > scheduler->host_capacity)
		return false;
	for (uint32_t rank = 0; rank < message->rank; rank++)
		ps_code_host(&codec, &(struct ps_host){0});
	if (!ps_code_map(&codec, &map, message->rank))
		return false;
	bool fits = map->count == scheduler->map->count;

	if (!fits || (recovery->has_run && map->epoch <= scheduler->map->epoch)) {
		free(map);
		return fits;
	}
	memset(recovery->hosts, 0, scheduler->host_capacity * sizeof(*recovery->hosts));
	for (uint32_t rank = 0; rank < message->rank; rank++)
		ps_code_host(&hosts, &recovery->hosts[rank]);
	free(scheduler->map);
	scheduler->map = map;
	scheduler->host_count = message->rank;
	recovery->has_run = true;
	return true;
}

static bool on_presence(struct ps_scheduler *scheduler, const struct ps_control_peer *peer,
                        const struct ps_message *message)
{
	uint32_t incarnation = (uint32_t)message->status;
	bool is_gone = message->number != PS_WORKER_JOINED;

	if (message->role == TIL_PS_READER && message->rank < scheduler->recovery->job.membership.reader_capacity) {
		struct ps_reader_slot *reader = &scheduler->readers[message->rank];

		if (incarnation > reader->incarnation || (incarnation == reader->incarnation && is_gone))
			*reader = (struct ps_reader_slot){.incarnation = incarnation, .is_awaited = !is_gone};
		return true;
	}
	if (message->role != TIL_PS_WORKER || message->rank >= scheduler->worker_capacity)
		return false;
	struct ps_worker_slot *slot = &scheduler->workers[message->rank];

	scheduler->recovery->news[message->rank].hosts_told +=
	        peer->hello.roles == TIL_PS_SERVER && message->number == PS_WORKER_LEFT;
	slot->initial_left |= message->id != 0;
	if (incarnation > slot->incarnation ||
	    (incarnation == slot->incarnation && is_gone && slot->state != PS_SLOT_DIED)) {
		slot->incarnation = incarnation;
		slot->state = !is_gone                            ? PS_SLOT_TAKEN
		              : message->number == PS_WORKER_LEFT ? PS_SLOT_LEFT
		                                                  : PS_SLOT_DIED;
	}
	return true;
}

/* Tables are merged last, since a server that was dropped may know of ids that have since gone to other tables. */
static bool on_table(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_known_table table = {.restores = message->status, .progress = message->id};
	struct ps_bytes *tables = &peer->returner->tables;
	struct ps_codec codec = ps_codec_reading(message);

	if (message->number != tables->end / sizeof(table) || message->number >= PS_MAX_TABLES ||
	    !ps_code_spec(&codec, &table.spec))
		return false;
	ps_bytes_append(tables, &table, sizeof(table));
	return !tables->broken || fail_for_memory(scheduler);
}

static bool on_end(struct ps_recovery *recovery, const struct ps_message *message)
{
	struct ps_barrier_counts counts;

	if (message->bytes != sizeof(counts) || message->number > PS_MAX_TABLES)
		return false;
	memcpy(&counts, message->body, sizeof(counts));
	for (unsigned roles = 0; roles <= PS_ALL_ROLES; roles++)
		recovery->barriers.passed[roles] = til_max(recovery->barriers.passed[roles], counts.passed[roles]);
	recovery->barriers.checkpointed = til_max(recovery->barriers.checkpointed, counts.checkpointed);
	recovery->has_opened_sync |= message->status != 0;
	recovery->table_limit = (uint32_t)til_max(recovery->table_limit, message->number);
	return true;
}

static bool merge(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	switch (message->type) {
	case PS_WELCOME:
		return on_welcome(scheduler, peer, message);
	case PS_START:
		return true;
	case PS_MAP:
		return on_map(scheduler, message);
	case PS_PRESENCE:
		return on_presence(scheduler, peer, message);
	case PS_MAKE_TABLE:
		return on_table(scheduler, peer, message);
	case PS_KEPT_STATE:
	case PS_KEPT_POSITION:
		return on_kept(scheduler, peer, message);
	default:
		return message->type == PS_VIEW_END && on_end(scheduler->recovery, message);
	}
}

bool ps_views_receive(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_returner *returner = peer->returner;

	if (returner->has_welcome == (message->type == PS_WELCOME))
		return false;
	returner->has_welcome = true;
	returner->had_map |= message->type == PS_MAP;
	returner->is_done |= message->type == PS_VIEW_END;
	peer->has_attached |= message->type == PS_KEPT_STATE && peer->hello.roles == TIL_PS_WORKER;
	if (message->type == PS_START) {
		ps_message_text(message, peer->endpoint_address, sizeof(peer->endpoint_address));
		peer->has_network_port = !message->status;
	}
	return !returner->is_heard || merge(scheduler, peer, message);
}

bool ps_views_list(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	uint32_t rank = peer->returner->rank, incarnation = peer->returner->incarnation;

	if (peer->hello.roles == TIL_PS_WORKER)
		return rank < scheduler->worker_capacity && scheduler->workers[rank].state == PS_SLOT_TAKEN &&
		       scheduler->workers[rank].incarnation == incarnation;
	return peer->hello.roles == TIL_PS_SERVER && rank < scheduler->host_count &&
	       scheduler->recovery->hosts[rank].lcores && scheduler->recovery->hosts[rank].incarnation == incarnation;
}

bool ps_views_list_as_left(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	uint32_t rank = peer->returner->rank;

	return peer->hello.roles == TIL_PS_WORKER && rank < scheduler->worker_capacity &&
	       scheduler->workers[rank].state == PS_SLOT_LEFT &&
	       scheduler->workers[rank].incarnation == peer->returner->incarnation;
}

/* Hosts outlast the workers, so they keep what only a worker that is going and the scheduler know. */
void ps_recovery_entrust(struct ps_scheduler *scheduler, uint32_t rank)
{
	const struct ps_worker_slot *slot = &scheduler->workers[rank];
	struct ps_message kept = {.status = (int32_t)slot->incarnation, .rank = rank, .number = slot->step};
	struct ps_control_peer *keeper = NULL;

	for (uint32_t i = 0; i < scheduler->host_count; i++) {
		struct ps_control_peer *host = scheduler->servers[(rank + i) % scheduler->host_count];

		if (!host || !host->started)
			continue;
		keeper = keeper ? keeper : host;
		for (unsigned roles = 1; roles <= PS_ALL_ROLES; roles++)
			if (scheduler->barriers[roles].passed)
				ps_message_put(&host->out,
				               &(struct ps_message){.type = PS_BARRIER_NUMBER,
				                                    .role = roles,
				                                    .number = scheduler->barriers[roles].passed + 1});
	}
	if (keeper && slot->attached) {
		kept.type = PS_KEPT_STATE;
		kept.body = slot->attached->data;
		kept.bytes = slot->attached->bytes;
		ps_message_put(&keeper->out, &kept);
	}
	if (keeper && (slot->position.bytes || slot->step)) {
		kept.type = PS_KEPT_POSITION;
		kept.body = slot->position.data;
		kept.bytes = slot->position.bytes;
		ps_message_put(&keeper->out, &kept);
	}
}
