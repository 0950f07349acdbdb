/* A scheduler under the fuzzer, and its nodes. */
#ifndef FUZZ_CONTROL_WORLD_H
#define FUZZ_CONTROL_WORLD_H

#include "cluster/scheduler/internal.h"
#include "script.h"

enum {
	NODES = 8,
	MOST_STEPS = 400,
	MOST_OWED = 32
};

struct node {
	struct ps_control_peer *peer;
	struct ps_bytes owed; /* Proper answers, not yet given. */
	/* For a restarted scheduler: the messages of these types that the node has been sent, or the latest MAP. */
	struct ps_bytes kept[PS_MESSAGE_TYPES];
	struct ps_control_hello hello;
};

struct world {
	struct script script;
	struct ps_scheduler *scheduler;
	struct node nodes[NODES];
	struct ps_disk_job *disk;
	uint64_t now_ns;
	bool has_lied; /* A node has given a restarted scheduler a false view. */
};

/* Tick the scheduler, check what it sends, and note each node's proper answers. */
void collect_output(struct world *world);
void hang_up(struct world *world, struct node *node);
void forget(struct node *node);

#endif
