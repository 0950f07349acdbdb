/* Where the copies of shards should be. These functions look at nothing but a map and a list of hosts. */
#ifndef PS_PLACEMENT_POLICY_H
#define PS_PLACEMENT_POLICY_H

#include "protocol/partition.h"

/* With replicas each initial lcore gets this many shards, so that those of a lost server go to more than one other. */
#define PS_SHARDS_PER_LCORE 2u

struct ps_policy_host {
	uint32_t lcores;     /* 0 if no process has this rank. */
	const char *machine; /* The same text for hosts that would fail together. */
	bool is_draining;
	bool is_avoided; /* It takes no new backup for now. */

	/* The policy's own counts. */
	uint32_t primaries;
	uint32_t copies;
	uint32_t shared; /* The backups that it holds for one other host. */
};

struct ps_policy {
	struct ps_partition_map *map;
	struct ps_policy_host *hosts; /* By rank. */
	uint32_t host_count;
};

struct ps_move {
	uint32_t shard;
	bool hands_over;        /* The primary and the backup change places. */
	struct ps_place backup; /* Otherwise: where the backup goes. */
};

/* Fill in the map's shards, of which it has the right count, for a job that is starting. */
void ps_policy_place_all(const struct ps_policy *policy, uint32_t replicas);
/* The best place for a new backup of @shard. Returns false if no host can take one. */
bool ps_policy_choose_backup(const struct ps_policy *policy, uint32_t shard, struct ps_place *backup);
/*
 * The next move that empties a draining host or, if @evens_out, that shares the work more evenly. Returns false if
 * there is none; repeated moves always come to that. Every shard must have a backup.
 */
bool ps_policy_choose_move(const struct ps_policy *policy, bool evens_out, struct ps_move *move);

#endif
