/* A checkpoint holds the moment of its cut, whatever the lcore does while the writer runs. */
#include "cluster.h"

#include <pthread.h>
#include <stdatomic.h>

TestSuite(snapshot, .init = make_scratch, .fini = remove_scratch);

enum {
	ROW = 4,
	SLICE = 64,
	DENSE_LENGTH = 1500007
};

struct writing {
	struct cluster *cluster;
	atomic_bool done;
	int status;
};

static void *write_shard(void *argument)
{
	struct writing *writing = argument;
	struct cluster *cluster = writing->cluster;

	free(cluster->receipts[0]);
	writing->status = ps_snapshot_write(cluster->snapshots[0], scratch, cluster->number, 0, &cluster->receipts[0]);
	writing->done = true;
	return NULL;
}

static void save_while(struct cluster *cluster, void (*disturb)(struct ps_store *, uint64_t *), uint64_t *seed)
{
	struct writing writing = {.cluster = cluster};
	pthread_t thread;

	cluster_cut(cluster);
	disturb(cluster->stores[0][0], seed);
	cr_assert_eq(pthread_create(&thread, NULL, write_shard, &writing), 0);
	while (!writing.done)
		disturb(cluster->stores[0][0], seed);
	pthread_join(thread, NULL);
	ps_snapshot_free(cluster->snapshots[0]);
	cr_assert_eq(writing.status, 0);
	expect_ok(cluster_commit(cluster, 2));
}

static void *read_tensor(uint32_t tensor, uint64_t *items)
{
	struct til_ps_saved *saved;

	expect_ok(til_ps_saved_open(scratch, 0, &saved));

	const struct til_ps_saved_tensor *about = til_ps_saved_tensor(saved, 0, tensor);
	void *data = malloc(about->bytes + 1);

	*items = about->shape[0];
	expect_ok(til_ps_saved_read(saved, 0, tensor, data, about->bytes));
	til_ps_saved_close(saved);
	return data;
}

/* It does not depend on the order of the rows. */
static uint64_t saved_rows_digest(void)
{
	uint64_t rows, digest = 0, *values = read_tensor(0, &rows), *ids = read_tensor(1, &rows);

	for (uint64_t i = 0; i < rows; i++)
		digest += XXH3_64bits_withSeed(values + i * ROW, ROW * sizeof(*values), ids[i]);
	free(values);
	free(ids);
	return digest;
}

/* Change rows, make new ones by pulling and by setting, and so evict others. */
static void disturb_rows(struct ps_store *store, uint64_t *seed)
{
	uint64_t ids[SLICE], rows[SLICE * ROW], kind = next_random(seed) % 3, first = next_random(seed) % 150000;
	struct ps_update update;

	for (uint64_t i = 0; i < SLICE; i++)
		ids[i] = (first + i * 1009) % 150000;
	fill_random(rows, SLICE * ROW, TIL_PS_INT64, seed);
	ps_store_begin_update(store, 1, &update);
	if (kind == 0   ? ps_sparse_pull(store, ids, SLICE, rows)
	    : kind == 1 ? ps_sparse_set(store, ids, SLICE, rows)
	                : ps_sparse_update(store, &update, ids, SLICE, rows, false))
		cr_assert_fail("%s", til_last_error());
}

static void delete_and_disturb_rows(struct ps_store *store, uint64_t *seed)
{
	uint64_t ids[SLICE];

	for (uint64_t i = 0; i < SLICE; i++)
		ids[i] = next_random(seed) % 150000;
	ps_sparse_delete(store, ids, SLICE);
	disturb_rows(store, seed);
}

Test(snapshot, sparse_rows_are_saved_as_they_were_through_deletion_and_expiry)
{
	struct ps_table_spec spec =
	        spec_of((struct til_ps_table_options){.row_length = ROW, .type = TIL_PS_INT64, .expire_after = 500});
	struct cluster cluster = cluster_of(&spec, 1, 1);
	struct ps_store *store = cluster.stores[0][0];

	for (uint64_t round = 0, seed = 1; round < 5; round++) {
		uint64_t digest = 0, saved_digest = 0, rows, cursor = UINT64_MAX, id, row[ROW];

		for (int i = 0; i < 700; i++)
			disturb_rows(store, &seed);
		while (cursor) {
			if (ps_sparse_list(store, &cursor, 1, &id)) {
				ps_sparse_read(store, &id, 1, row);
				digest += XXH3_64bits_withSeed(row, sizeof(row), id);
			}
		}
		save_while(&cluster, delete_and_disturb_rows, &seed);

		uint64_t *values = read_tensor(0, &rows), *ids = read_tensor(2, &rows);

		for (uint64_t i = 0; i < rows; i++)
			saved_digest += XXH3_64bits_withSeed(values + i * ROW, sizeof(row), ids[i]);
		cr_assert(rows > 10000 && saved_digest == digest, "round %lu", round);
		free(values);
		free(ids);
	}
	cluster_free(&cluster);
}

Test(snapshot, sparse_rows_are_saved_as_they_were_through_changes_growth_and_eviction)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){
	        .row_length = ROW, .type = TIL_PS_INT64, .flags = TIL_PS_EVICT, .memory_limit = 6500000});
	struct cluster cluster = cluster_of(&spec, 1, 1);
	uint64_t seed = 1;

	for (int round = 0; round < 5; round++) {
		for (int i = 0; i < 700; i++)
			disturb_rows(cluster.stores[0][0], &seed);
		cluster_save(&cluster);

		uint64_t at_rest = saved_rows_digest();

		save_while(&cluster, disturb_rows, &seed);
		cr_assert_eq(saved_rows_digest(), at_rest, "round %d", round);
	}
	cr_expect_gt(ps_store_usage(cluster.stores[0][0]).evictions, 0);
	cluster_free(&cluster);
}

static void disturb_range(struct ps_store *store, uint64_t *seed)
{
	static float gradient[1500];
	uint64_t count = next_random(seed) % 1500, at = next_random(seed) % (DENSE_LENGTH - count + 1);
	struct ps_update update;

	fill_random(gradient, count, TIL_PS_FLOAT32, seed);
	ps_store_begin_update(store, 1, &update);
	if (count % 2)
		ps_dense_set(store, at, count, gradient);
	else
		ps_dense_update(store, &update, at, count, gradient, NULL);
}

static uint64_t saved_tensors_digest(void)
{
	uint64_t digest = 0, items;

	for (uint32_t tensor = 0; tensor < 3; tensor++) {
		void *data = read_tensor(tensor, &items);

		digest = XXH3_64bits_withSeed(data, items * sizeof(float), digest);
		free(data);
	}
	return digest;
}

Test(snapshot, a_dense_table_and_its_state_are_saved_as_they_were)
{
	struct ps_table_spec spec =
	        spec_of((struct til_ps_table_options){.length = DENSE_LENGTH, .optimizer = rule_case(TIL_PS_ADAM)});
	struct cluster cluster = cluster_of(&spec, 1, 1);
	uint64_t seed = 2;

	for (int round = 0; round < 2; round++) {
		cluster_save(&cluster);

		uint64_t at_rest = saved_tensors_digest();

		save_while(&cluster, disturb_range, &seed);
		cr_assert_eq(saved_tensors_digest(), at_rest, "round %d", round);
	}
	cluster_free(&cluster);
}

Test(snapshot, one_that_is_cancelled_or_never_written_does_not_spoil_the_next)
{
	struct ps_table_spec specs[] = {
	        spec_of((struct til_ps_table_options){.name = "dense", .length = 70000}),
	        spec_of((struct til_ps_table_options){.name = "sparse", .row_length = 3}),
	};
	struct cluster cluster = cluster_of(specs, 2, 1);

	for (uint64_t round = 0; round < 4; round++) {
		struct cluster restored = cluster_of(specs, 2, 2);
		struct ps_snapshot *second;

		cluster_cut(&cluster);
		expect_error(ps_snapshot_cut_after(cluster.stores[0], 2, 0, 0, &second), -EBUSY, "previous checkpoint");
		cluster_step(&cluster, round);
		ps_snapshot_cancel(cluster.snapshots[0]);
		if (round % 2)
			expect_error(cluster_write(&cluster), -ECANCELED, "cancelled");
		else
			ps_snapshot_free(cluster.snapshots[0]);
		for (uint64_t saves = 0; saves <= round / 2; saves++)
			cluster_save(&cluster);
		cr_assert_eq(cluster_restore(&restored, scratch), 1, "%s", til_last_error());
		cr_expect_eq(cluster_digest(&restored), cluster_digest(&cluster));
		cluster_free(&restored);
	}
	cluster_free(&cluster);
}
