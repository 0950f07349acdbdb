/* The copies of shards that a node hosts, and what it knows of the partition map. */
#ifndef PS_NODE_SHARDS_H
#define PS_NODE_SHARDS_H

#include "cluster/member/member.h"
#include "node/loop.h"
#include "protocol/buffer.h"

/*
 * One copy of a shard. Once the node has started only its background thread adds and removes copies, holding the map's
 * lock and the loop's. So that thread may walk the lists with neither.
 */
struct ps_hosted {
	struct ps_shard *shard;
	struct ps_loop *loop;
	LIST_ENTRY(ps_hosted) loop_link;
	TAILQ_ENTRY(ps_hosted) link;
	uint32_t index;
	struct ps_table *new_table;   /* While the background thread makes one. */
	struct ps_snapshot *snapshot; /* The background thread sets it, under the map's lock. */

	/* Changed under both the map's lock and the loop's. */
	uint32_t epoch;
	bool is_backup;
	bool is_preparing; /* Its primary will copy every table to it, so it restores none from a checkpoint. */
	bool is_stopped;   /* The map no longer names it, and it is soon destroyed. */
};

/* The loop's only shard, in a job without replicas. */
static inline struct ps_shard *ps_loop_shard(const struct ps_loop *loop)
{
	return LIST_FIRST(&loop->shards)->shard;
}

struct ps_known_host {
	struct ps_host host;
	struct til_address address;
	bool is_reached; /* The address is valid. */
	char *why_not;   /* The error of the last try to reach it, or NULL. The first loop's lock guards it too. */
};

/* What a new copy has to be told of one worker or reader. */
struct ps_known_peer {
	uint32_t incarnation;
	bool is_present;
	bool has_gone; /* Some process of this rank has. */
	bool has_died;
};

struct ps_node_map {
	pthread_mutex_t lock; /* Taken before any loop's. */
	struct ps_partition_map *current;
	struct ps_known_host *hosts; /* By rank. */
	uint32_t host_count;
	TAILQ_HEAD(, ps_hosted) hosted;
	struct ps_known_peer *peers; /* NULL unless the node is a host. */
	uint64_t failovers;

	/* The control thread's. */
	uint32_t next_to_reach;
	uint64_t reach_ns; /* When to try the hosts that it has not reached, or TIL_NEVER. */

	/* The background thread's. */
	struct ps_buffer specs; /* With replicas: struct ps_table_spec *, by table id. NULL for none. */
	uint32_t spec_count;
};

/* shards.c */

/* Make the copies that the first map gives this node, and listen for connections to them. */
int ps_node_open_shards(struct til_ps *ps);
/* An empty copy, which no loop runs yet. NULL on failure; til_last_error() says why. */
struct ps_hosted *ps_hosted_create(struct til_ps *ps, uint32_t index, const struct ps_partition *partition,
                                   bool is_backup);
/* Have its loop run it. The caller holds the map's lock and the loop's, if the loops have started. */
void ps_hosted_add(struct ps_hosted *hosted);
/* It must be in no list. */
void ps_hosted_destroy(struct ps_hosted *hosted);
/* Once no thread or frame uses them. */
void ps_node_close_shards(struct til_ps *ps);
void ps_node_note_presence(struct til_ps *ps, uint32_t rank, enum ps_presence presence, uint32_t incarnation);
/* This node's copy of shard @index, primary or backup, or NULL. The caller holds the map's lock. */
struct ps_hosted *ps_node_hosted(const struct til_ps *ps, uint32_t index);

/* shard_tables.c. These run on the background thread. */

int ps_node_create_table(void *ps, uint32_t id, const struct ps_table_spec *spec, bool restores);
int ps_node_drop_table(void *ps, uint32_t id, unsigned attempt);
/* Give a new backup every table of the job, empty. */
int ps_hosted_create_tables(struct ps_hosted *hosted);

/* map.c */

int ps_node_open_map(struct til_ps *ps);
void ps_node_close_map(struct til_ps *ps);
void ps_node_add_map_events(struct ps_member_events *events);
/* Without replicas: find every host's address, waiting for each, and give them to the worker. */
int ps_node_find_shards(struct til_ps *ps);
/* The worker's `unreachable` callback. */
void ps_node_report_unreachable(void *ps, uint32_t shard, uint32_t epoch, const char *why);

/* backups.c: the `map_work` event. It destroys the copies that were stopped, and makes the new backups. */
int ps_node_tend_backups(void *ps, unsigned attempt);

#endif
