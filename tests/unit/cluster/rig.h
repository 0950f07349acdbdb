/* A scheduler with a clock that moves by hand, and nodes whose every message the test writes. */
#ifndef CLUSTER_RIG_H
#define CLUSTER_RIG_H

#include "cluster/scheduler/scheduler.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

#define SECOND UINT64_C(1000000000)

enum {
	RIG_NODES = 1100,
	RIG_SERVERS = 8
};

struct node {
	struct ps_control_peer *peer; /* NULL once it is disconnected. */
	struct ps_bytes inbox;
	struct ps_message last; /* Its body lasts until the next expect(). */
	uint8_t *body;
	char text[TIL_ERROR_MAX];
	struct ps_control_welcome welcome;
	struct ps_partition_map *map; /* The latest that it has read. */
	struct ps_host hosts[RIG_SERVERS];
	bool silent;  /* It sends no heartbeats. */
	bool is_busy; /* settle() passes it over. */
};

struct rig {
	struct ps_scheduler *scheduler;
	uint64_t now_ns;
	struct node *nodes[RIG_NODES];
	int node_count;
	struct node *servers[RIG_SERVERS];
	struct node *workers[RIG_NODES];
	int server_count;
	int worker_count;
	struct ps_disk_job *disk;
};

/* Each test has a process of its own. */
extern struct rig rig;

struct ps_scheduler_config config_for(uint32_t workers, uint32_t servers);
void rig_open(const struct ps_scheduler_config *config);
void rig_close(void);
/* Let every node join in rank order: with replicas the scheduler first, then servers, then workers. */
void rig_gather(const struct ps_scheduler_config *config);
/* Then start them all. */
void rig_start(void);
void rig_run(const struct ps_scheduler_config *config);
/* Let time pass, with heartbeats from all but the silent. */
void rig_wait(uint64_t ns);

struct ps_control_hello hello_for(unsigned roles, uint32_t rank);
struct node *connect_node(void);
struct node *greet(struct ps_control_hello hello);
void say(struct node *node, struct ps_message message);
void say_bytes(struct node *node, const void *data, size_t bytes);
void hang_up(struct node *node);

/* The node's next message, heartbeats aside, which must be of this type. */
const struct ps_message *expect(struct node *node, enum ps_message_type type);
void expect_text(struct node *node, enum ps_message_type type, int status, const char *part);
const struct ps_membership *expect_welcome(struct node *node);
/* Reads a MAP into the node. */
const struct ps_partition_map *expect_map(struct node *node);
/* The type of the next message, heartbeats aside, which stays in the inbox; or 0. */
uint32_t next_type(struct node *node);
void expect_nothing(struct node *node);
/* Every host confirms that worker's change of presence; the other workers just hear of it. */
void confirm_presence(uint32_t rank, enum ps_presence presence);
void leave(uint32_t rank);

struct ps_table_spec dense_spec(const char *name, uint64_t length, enum til_ps_consistency consistency);
void ask_for_table(struct node *node, struct ps_table_spec spec);
/* Worker 0 opens it, and every server makes it. */
void open_table(struct ps_table_spec spec);
/* Say WRITTEN, with @receipt for each shard whose primary this server is. */
void send_receipts(struct node *server, const char *receipt);
/* The disk job that must be waiting; finish_disk() ends it. */
struct ps_disk_job *expect_disk(enum ps_disk_task task);
void finish_disk(int status, const char *why);

#endif
