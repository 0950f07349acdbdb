/*
 * The partition map: which process holds each shard, and which its backup. The scheduler alone changes it, and raises
 * its epoch each time. The number of shards is fixed for the life of a job; placement.h says what each one holds.
 */
#ifndef PS_PARTITION_H
#define PS_PARTITION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A host is a process that has shards: a server or, in a job without servers, a worker. */
struct ps_place {
	uint16_t host; /* Its rank. */
	uint16_t lcore;
};

enum ps_backup_state {
	PS_NO_BACKUP,
	PS_BACKUP_PREPARING, /* Its host is making empty tables. The primary takes no notice yet. */
	PS_BACKUP_COPYING,   /* The primary sends it the tables, and every change. */
	PS_BACKUP_CURRENT,   /* It has all that the primary has answered, so it may take over. */
};

/* Each epoch is the map's at the time when that place was chosen, and so names one copy of the shard. */
struct ps_partition {
	struct ps_place primary;
	struct ps_place backup;
	uint32_t primary_epoch;
	uint32_t backup_epoch;
	enum ps_backup_state backup_state;

	/*
	 * A planned move never leaves the shard with one copy. A backup moves by way of a successor: a third copy,
	 * which replaces it once it has caught up. A primary moves by changing places with its backup. Either needs a
	 * current backup, and they do not overlap.
	 */
	struct ps_place successor;
	uint32_t successor_epoch;
	enum ps_backup_state successor_state; /* Never PS_BACKUP_CURRENT. */
	bool is_handing_over;                 /* The primary takes no more requests, and lets its backup catch up. */
};

struct ps_partition_map {
	uint32_t epoch; /* The first is 1. */
	uint32_t count;
	struct ps_partition shards[];
};

/* What a node tells the scheduler about a shard. Each names the epoch of the copy that it concerns. Those
 * on a backup serve for a successor too. */
enum ps_shard_report {
	PS_BACKUP_PREPARED,     /* From the backup: its tables are made. */
	PS_BACKUP_FAILED,       /* From the backup: it cannot make its tables, or cannot apply the log. */
	PS_BACKUP_CAUGHT_UP,    /* From the primary: the copy is whole, and answers now wait for the backup. */
	PS_BACKUP_UNREACHABLE,  /* From the primary, once a second: the log's connection is broken or cannot be made. */
	PS_PRIMARY_UNREACHABLE, /* From a worker or reader, once a second: the same, for its own connection. */
	PS_PRIMARY_HANDED_OVER, /* From the primary: both copies are the same, and stay so until the next map. */
};

static inline size_t ps_map_bytes(uint32_t count)
{
	return sizeof(struct ps_partition_map) + count * sizeof(struct ps_partition);
}

static inline bool ps_is_primary(const struct ps_partition *shard, int host)
{
	return shard->primary.host == host;
}

static inline bool ps_is_backup(const struct ps_partition *shard, int host)
{
	return shard->backup_state != PS_NO_BACKUP && shard->backup.host == host;
}

static inline bool ps_is_successor(const struct ps_partition *shard, int host)
{
	return shard->successor_state != PS_NO_BACKUP && shard->successor.host == host;
}

/* The copy that @host keeps from the primary's log, be it the backup or its successor. */
struct ps_standby {
	struct ps_place place;
	uint32_t epoch;
	enum ps_backup_state state; /* PS_NO_BACKUP if it keeps neither. */
};

static inline struct ps_standby ps_standby_on(const struct ps_partition *shard, int host)
{
	if (ps_is_backup(shard, host))
		return (struct ps_standby){shard->backup, shard->backup_epoch, shard->backup_state};
	if (ps_is_successor(shard, host))
		return (struct ps_standby){shard->successor, shard->successor_epoch, shard->successor_state};
	return (struct ps_standby){0};
}

/* The first shard whose primary is on that lcore, or map->count if there is none. */
static inline uint32_t ps_shard_at(const struct ps_partition_map *map, int host, uint32_t lcore)
{
	uint32_t shard = 0;

	while (shard < map->count &&
	       (map->shards[shard].primary.host != host || map->shards[shard].primary.lcore != lcore))
		shard++;
	return shard;
}

#endif
