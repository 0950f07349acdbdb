/* A job with replicas on the rig. At the start shard N has its primary on server N % servers. */
#ifndef CLUSTER_REPLICATED_H
#define CLUSTER_REPLICATED_H

#include "rig.h"

#define MILLISECOND (SECOND / 1000)

struct ps_scheduler_config replicated_config(uint32_t workers, uint32_t servers);
void run_replicated(uint32_t workers, uint32_t servers);
/* The nodes confirm maps, presence and tables until only other messages are left. */
void settle(void);
/* The same, and servers also prepare and fill new backups, and hand over. */
void settle_and_copy(void);
/* A shard as worker 0 last read it. */
const struct ps_partition *shard_at(uint32_t index);
void report(struct node *node, uint32_t shard, uint32_t epoch, enum ps_shard_report what);
/* A server that comes to the running job and opens its port. It has read its first map. */
struct node *add_server(uint32_t rank);
/* Every shard has a CURRENT backup, and this server holds so many primaries and backups. */
void expect_share(int server, uint32_t primaries, uint32_t backups);

#endif
