/* Looking into the servers: whether a shard's two copies agree, and what its primary holds. */
#include "trial.h"

#include "cluster/scheduler/state.h"
#include "store/replica.h"
#include "store/sparse.h"
#include <stdlib.h>

enum {
	LONGEST_ITEM = 1024,
	/* Longer than the scheduler waits before it tries again where a backup has failed. */
	SETTLING_SECONDS = 400
};

uint64_t digest_bytes(uint64_t digest, const void *data, size_t bytes)
{
	for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
		uint64_t word = 0;

		memcpy(&word, (const char *)data + at, til_min(bytes - at, sizeof(word)));
		digest = ps_hash_id(digest + word + 1);
	}
	return ps_hash_id(digest + bytes + 1);
}

const struct ps_partition_map *current_map(const struct sim_job *job)
{
	const struct ps_scheduler *scheduler = job->scheduler->scheduler;

	return job->scheduler->state == SIM_RUNNING && scheduler->phase == PS_JOB_RUNNING ? scheduler->map : NULL;
}

struct ps_shard *copy_on(const struct sim_process *server, uint32_t shard)
{
	const struct ps_hosted *hosted =
	        server && server->state == SIM_RUNNING ? ps_node_hosted(server->ps, shard) : NULL;

	return hosted ? hosted->shard : NULL;
}

static struct ps_store *store_on(const struct sim_job *job, struct ps_place place, uint32_t shard, uint32_t id)
{
	const struct ps_table *table = ps_shard_table(copy_on(job->servers[place.host], shard), id);

	cr_assert(table, "server %u lacks table %u of shard %u", place.host, id, shard);
	return ps_table_store(table);
}

struct ps_store *primary_store(const struct sim_job *job, uint32_t shard, uint32_t table)
{
	return store_on(job, current_map(job)->shards[shard].primary, shard, table);
}

static bool is_settled(const struct sim_job *job)
{
	const struct ps_partition_map *map = current_map(job);
	uint32_t servers = 0;

	for (uint32_t rank = 0; rank < job->options.servers + SIM_SPARE_SERVERS; rank++) {
		if (job->servers[rank] && job->servers[rank]->state < SIM_RUNNING)
			return false;
		servers += job->servers[rank] && job->servers[rank]->state == SIM_RUNNING;
	}
	for (uint32_t index = 0; map && index < map->count; index++) {
		const struct ps_partition *shard = &map->shards[index];
		const struct ps_shard *primary = copy_on(job->servers[shard->primary.host], index);

		if (!primary || ps_shard_is_backup(primary) || shard->is_handing_over ||
		    shard->successor_state != PS_NO_BACKUP)
			return false;
		if (servers == 1 && shard->backup_state == PS_NO_BACKUP)
			continue;
		if (shard->backup_state != PS_BACKUP_CURRENT || !copy_on(job->servers[shard->backup.host], index) ||
		    ps_shard_replica_stats(primary)->lag_bytes)
			return false;
	}
	return map;
}

void await_backups(struct trial *trial)
{
	struct sim *sim = trial->job->sim;
	uint64_t end_ns = sim_now(sim) + SETTLING_SECONDS * SIM_S;

	do {
		trial_assert(trial, sim_now(sim) < end_ns, "the shards do not get their backups again");
		sim_run_for(sim, 10 * SIM_MS);
	} while (!is_settled(trial->job));
}

/* An item is an element with its optimizer state, or a row of them. Returns false if it has expired. */
static bool export_item(const struct ps_store *store, uint64_t number, uint64_t *id, char item[LONGEST_ITEM])
{
	uint64_t cursor = number + 1;

	cr_assert_leq(ps_store_export_bytes(store), LONGEST_ITEM);
	*id = number;
	if (store->sparse)
		ps_sparse_export_next(store, &cursor, 1, id, item);
	else
		ps_dense_export(store, number, 1, item);
	return !store->spec.options.expire_after || !ps_row_is_expired(store, item);
}

static uint64_t item_count(const struct ps_store *store)
{
	return store->sparse ? ps_sparse_rows_before(store, UINT64_MAX) : ps_dense_item_count(store);
}

/* Returns whether @other has every item of @store, or else the @id of one that it lacks or has otherwise. */
static bool has_all(const struct ps_store *other, const struct ps_store *store, uint64_t *id)
{
	char item[LONGEST_ITEM], twin[LONGEST_ITEM];

	for (uint64_t number = 0; number < item_count(store); number++) {
		if (!export_item(store, number, id, item))
			continue;
		if (!store->sparse)
			ps_dense_export(other, number, 1, twin);
		else if (!ps_sparse_export(other, id, 1, &(uint64_t){0}, twin))
			return false;
		if (memcmp(item, twin, store->layout.item_bytes) != 0)
			return false;
	}
	return true;
}

void expect_copies_to_agree(struct trial *trial, const struct lane *lane)
{
	const struct ps_partition_map *map = current_map(trial->job);
	const char *name = lane->exercise->name;
	uint32_t table = ps_table_id(lane->table);

	for (uint32_t shard = 0; lane->exercise->table.row_length && shard < map->count; shard++) {
		if (map->shards[shard].backup_state == PS_NO_BACKUP)
			continue;

		const struct ps_store *primary = primary_store(trial->job, shard, table);
		const struct ps_store *backup = store_on(trial->job, map->shards[shard].backup, shard, table);
		struct ps_store_state one = ps_store_state(primary), other = ps_store_state(backup);
		uint64_t id = 0;

		trial_assert(trial, one.steps == other.steps && one.learning_rate == other.learning_rate,
		             "%s: the copies of shard %u are at steps %lu and %lu, with rates %g and %g", name, shard,
		             (unsigned long)one.steps, (unsigned long)other.steps, one.learning_rate,
		             other.learning_rate);
		for (; primary; primary = ps_store_counters(primary), backup = ps_store_counters(backup))
			trial_assert(trial, has_all(backup, primary, &id) && has_all(primary, backup, &id),
			             "%s: the copies of shard %u differ at %lu", name, shard, (unsigned long)id);
	}
}

/* Which shard holds a dense element depends on the table's id, and that on the order in which tables were opened. */
uint64_t digest_of_table(const struct trial *trial, uint32_t table)
{
	char item[LONGEST_ITEM];
	uint64_t sum = 0, id;

	for (uint32_t shard = 0; shard < trial->shards; shard++) {
		const struct ps_store *store = primary_store(trial->job, shard, table);

		for (sum += ps_store_state(store).steps; store; store = ps_store_counters(store))
			for (uint64_t number = 0; number < item_count(store); number++)
				if (export_item(store, number, &id, item))
					sum += digest_bytes(id, item, store->layout.item_bytes);
	}
	return sum;
}
