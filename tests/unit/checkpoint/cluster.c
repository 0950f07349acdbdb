#include "cluster.h"

#include "store/frozen.h"

struct cluster cluster_of(const struct ps_table_spec *specs, uint32_t table_count, uint32_t shard_count)
{
	struct cluster cluster = {.shard_count = shard_count, .table_count = table_count, .specs = specs};

	for (uint32_t shard = 0; shard < shard_count; shard++)
		for (uint32_t table = 0; table < table_count; table++)
			cluster.stores[shard][table] = store_on(&specs[table], shard, shard_count);
	return cluster;
}

void cluster_free(struct cluster *cluster)
{
	for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
		for (uint32_t table = 0; table < cluster->table_count; table++)
			ps_store_destroy(cluster->stores[shard][table]);
		free(cluster->receipts[shard]);
	}
}

static uint64_t id_number(uint64_t index)
{
	return index * UINT64_C(0x0123456789abcdef);
}

static void step_store(struct ps_store *store, const char *gradients, uint64_t step)
{
	const struct til_ps_table_options *options = &ps_store_spec(store)->options;
	const struct ps_store_place *place = ps_store_place(store);
	size_t size = ps_type_size(options->type);
	struct ps_update update;

	ps_store_begin_update(store, 1, &update);
	if (options->length)
		ps_dense_update(store, &update, 0, place->range.end - place->range.begin,
		                gradients + place->range.begin * size, NULL);
	for (uint64_t i = 0; !options->length && i < ID_COUNT; i++) {
		uint64_t id = id_number(i);

		if (ps_hash_id(id + step) % 4 == 0 && ps_shard_of_id(id, place->shard_count) == place->shard &&
		    ps_sparse_update(store, &update, &id, 1, gradients + i * options->row_length * size, false))
			cr_assert_fail("%s", til_last_error());
	}
}

void cluster_step(struct cluster *cluster, uint64_t step)
{
	for (uint32_t table = 0; table < cluster->table_count; table++) {
		const struct til_ps_table_options *options = &cluster->specs[table].options;
		size_t count = options->length ? options->length : (size_t)ID_COUNT * options->row_length;
		char *gradients = malloc(count * ps_type_size(options->type));

		fill_random(gradients, count, options->type, &(uint64_t){step << 32 | table});
		for (uint32_t shard = 0; shard < cluster->shard_count; shard++)
			step_store(cluster->stores[shard][table], gradients, step);
		free(gradients);
	}
}

static uint64_t table_digest(struct cluster *cluster, uint32_t table, uint64_t digest)
{
	const struct til_ps_table_options *options = &cluster->specs[table].options;
	size_t size = ps_type_size(options->length ? ps_state_type(options->type) : options->type);
	size_t bytes = (options->length ? options->length : (size_t)ID_COUNT * options->row_length) * size;
	char *values = malloc(bytes);

	for (uint32_t shard = 0; options->length && shard < cluster->shard_count; shard++) {
		const struct ps_store *store = cluster->stores[shard][table];
		struct ps_range range = ps_store_place(store)->range;

		memcpy(values + range.begin * size, ps_dense_values(store), (range.end - range.begin) * size);
	}
	for (uint64_t i = 0; !options->length && i < ID_COUNT; i++)
		if (ps_sparse_pull(cluster->stores[ps_shard_of_id(id_number(i), cluster->shard_count)][table],
		                   &(uint64_t){id_number(i)}, 1, values + i * options->row_length * size))
			cr_assert_fail("%s", til_last_error());
	digest = XXH3_64bits_withSeed(values, bytes, digest);
	free(values);
	return digest;
}

uint64_t cluster_digest(struct cluster *cluster)
{
	uint64_t digest = 0;

	for (uint32_t table = 0; table < cluster->table_count; table++)
		digest = table_digest(cluster, table, digest);
	return digest;
}

void cluster_cut(struct cluster *cluster)
{
	expect_ok(ps_checkpoint_prepare(scratch, &cluster->number));
	for (uint32_t shard = 0; shard < cluster->shard_count; shard++)
		expect_ok(ps_snapshot_cut_after(cluster->stores[shard], cluster->table_count, cluster->number,
		                                cluster->parent, &cluster->snapshots[shard]));
}

int cluster_write(struct cluster *cluster)
{
	int status = 0;

	for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
		free(cluster->receipts[shard]);
		cluster->receipts[shard] = NULL;
		if (!status)
			status = ps_snapshot_write(cluster->snapshots[shard], scratch, cluster->number, shard,
			                           &cluster->receipts[shard]);
		ps_snapshot_free(cluster->snapshots[shard]);
	}
	return status;
}

int cluster_commit(struct cluster *cluster, unsigned keep)
{
	struct ps_position positions[] = {{"\0\377here", 6}, {NULL, 0}};
	struct ps_checkpoint_summary summary = {.number = cluster->number,
	                                        .parent = cluster->parent,
	                                        .step = 10 * cluster->number,
	                                        .worker_count = 2,
	                                        .positions = positions};

	return ps_checkpoint_commit(scratch, &summary, cluster->receipts, cluster->shard_count, keep);
}

void cluster_save(struct cluster *cluster)
{
	cluster_cut(cluster);
	expect_ok(cluster_write(cluster));
	expect_ok(cluster_commit(cluster, 2));
}

int cluster_restore(struct cluster *cluster, const char *dir)
{
	struct ps_checkpoint_summary summary;
	int status = ps_checkpoint_newest(dir, &summary);

	for (uint32_t shard = 0; shard < cluster->shard_count; shard++)
		for (uint32_t table = 0; status == 1 && table < cluster->table_count; table++)
			status = ps_checkpoint_restore(dir, summary.number, cluster->stores[shard][table]);
	ps_checkpoint_summary_free(&summary);
	return status;
}
