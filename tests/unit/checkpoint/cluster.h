/* Tables spread over the stores of several shards, with no network. Their checkpoint-dir is the scratch folder. */
#ifndef TEST_CLUSTER_H
#define TEST_CLUSTER_H

#include "checkpoint/manifest.h"
#include "tables.h"

#include <errno.h>

enum {
	SHARDS_MAX = 8,
	TABLES_MAX = 16,
	ID_COUNT = 300
};

struct cluster {
	uint32_t shard_count;
	uint32_t table_count;
	const struct ps_table_spec *specs;
	struct ps_store *stores[SHARDS_MAX][TABLES_MAX];
	/* A checkpoint under way. */
	uint64_t number;
	uint64_t parent; /* Which checkpoint the next may be a delta of. */
	struct ps_snapshot *snapshots[SHARDS_MAX];
	char *receipts[SHARDS_MAX];
};

struct cluster cluster_of(const struct ps_table_spec *specs, uint32_t table_count, uint32_t shard_count);
void cluster_free(struct cluster *cluster);
/* Push to all of each dense table, and to some of a sparse one's ID_COUNT ids. The gradients depend on @step alone. */
void cluster_step(struct cluster *cluster, uint64_t step);
/* A checksum of every value. It pulls, and so makes, all the rows. */
uint64_t cluster_digest(struct cluster *cluster);

void cluster_cut(struct cluster *cluster);
/* Write and free the snapshots. */
int cluster_write(struct cluster *cluster);
int cluster_commit(struct cluster *cluster, unsigned keep);
void cluster_save(struct cluster *cluster);
int cluster_restore(struct cluster *cluster, const char *dir);

#endif
