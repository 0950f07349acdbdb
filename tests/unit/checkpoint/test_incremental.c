/* Deltas. Whatever happens to a table, its chain must hold just what the stores did at the cut. */
#include "cluster.h"
#include "store/frozen.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(incremental, .init = make_scratch, .fini = remove_scratch);

enum {
	TABLES = 5,
	ROW = 3,
	IDS = 4000
};

static const struct ps_table_spec *specs(uint64_t expire_after)
{
	static struct ps_table_spec sets[2][TABLES];
	struct ps_table_spec *all = sets[expire_after > 100];
	const struct til_ps_table_options options[TABLES] = {
	        {.name = "plain", .row_length = ROW},
	        {.name = "evicts", .row_length = ROW, .flags = TIL_PS_EVICT, .memory_limit = 60000},
	        {.name = "expires", .row_length = ROW, .expire_after = expire_after, .storage = TIL_PS_STORE_BFLOAT16},
	        {.name = "admits", .row_length = ROW, .admit_after = 2, .expire_after = 9},
	        {.name = "dense", .length = 7},
	};

	for (int i = 0; i < TABLES; i++) {
		all[i] = spec_of(options[i]);
		all[i].options.optimizer = til_ps_optimizer_defaults(i % 2 ? TIL_PS_ADAM : TIL_PS_ADAGRAD, 0.1);
	}
	return all;
}

static struct cluster resume(const struct ps_table_spec *tables, uint32_t table_count, uint32_t shard_count)
{
	struct cluster cluster = cluster_of(tables, table_count, shard_count);
	struct ps_checkpoint_summary summary;

	cr_assert_geq(cluster_restore(&cluster, scratch), 0, "%s", til_last_error());
	cr_assert_geq(ps_checkpoint_newest(scratch, &summary), 0);
	cluster.number = summary.number;
	ps_checkpoint_summary_free(&summary);
	for (uint32_t shard = 0; shard < shard_count; shard++)
		for (uint32_t table = 0; table < table_count; table++)
			expect_ok(ps_store_track_changes(cluster.stores[shard][table]));
	return cluster;
}

/* One step, in which each sparse table has @count ids pushed, pulled or deleted. */
static void churn(struct cluster *cluster, int count, uint64_t *random)
{
	for (uint32_t table = 0; table < cluster->table_count; table++) {
		struct ps_update update;

		for (uint32_t shard = 0; shard < cluster->shard_count; shard++)
			ps_store_begin_update(cluster->stores[shard][table], 1, &update);
		for (int i = 0; !cluster->specs[table].options.length && i < count; i++) {
			uint64_t id = next_random(random) % IDS, action = next_random(random) % 8;
			struct ps_store *store = cluster->stores[ps_shard_of_id(id, cluster->shard_count)][table];
			float row[ROW];

			fill_random(row, ROW, TIL_PS_FLOAT32, random);
			if (action < 2)
				ps_sparse_delete(store, &id, 1);
			else if (action == 2   ? ps_sparse_pull(store, &id, 1, row)
			         : action == 3 ? ps_sparse_set(store, &id, 1, row)
			                       : ps_sparse_update(store, &update, &id, 1, row, false))
				cr_assert_fail("%s", til_last_error());
		}
	}
}

/* A sum over every table's rows, optimizer state and ids, in any order. */
static uint64_t digest_of(const char *dir, uint64_t number)
{
	struct til_ps_saved *saved;
	uint64_t sum = 0;

	expect_ok(til_ps_saved_open(dir, number, &saved));
	expect_ok(til_ps_saved_verify(saved));
	for (uint32_t table = 0; table < saved->info.table_count; table++) {
		uint64_t rows = saved->tables[table].tensors[0].shape[0], *hashes = calloc(rows + 1, sizeof(*hashes));

		for (uint32_t i = 0; i < saved->tables[table].view.tensor_count; i++) {
			size_t bytes = saved->tables[table].tensors[i].bytes;
			char *data = malloc(bytes + 1);

			expect_ok(til_ps_saved_read(saved, table, i, data, bytes));
			for (uint64_t row = 0; row < rows; row++)
				hashes[row] = XXH3_64bits_withSeed(data + row * (bytes / rows), bytes / rows,
				                                   hashes[row] + table);
			free(data);
		}
		while (rows--)
			sum += hashes[rows];
		free(hashes);
	}
	til_ps_saved_close(saved);
	return sum;
}

/* The digest of a full checkpoint in another folder. The stores' next checkpoint is then full too. */
static uint64_t full_digest(struct cluster *cluster)
{
	size_t length = strlen(scratch);

	snprintf(scratch + length, sizeof(scratch) - length, "/full");
	cluster->parent = 0;
	cluster_save(cluster);

	uint64_t digest = digest_of(scratch, 0);

	scratch[length] = 0;
	return digest;
}

struct facts {
	uint64_t bytes;
	uint64_t parent;
};

static struct facts info_of(uint64_t number)
{
	struct til_ps_saved *saved;

	expect_ok(til_ps_saved_open(scratch, number, &saved));

	struct facts facts = {saved->info.bytes, til_ps_saved_parent(saved)};

	til_ps_saved_close(saved);
	return facts;
}

static void save_delta(struct cluster *cluster)
{
	cluster->parent = cluster->number;
	cluster_save(cluster);
}

static void *write_shards(void *context)
{
	struct cluster *cluster = context;

	for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
		free(cluster->receipts[shard]);
		expect_ok(ps_snapshot_write(cluster->snapshots[shard], scratch, cluster->number, shard,
		                            &cluster->receipts[shard]));
	}
	return NULL;
}

Test(incremental, a_chain_holds_what_a_full_checkpoint_would_on_any_shards_while_the_tables_go_on_changing)
{
	static const uint32_t shard_counts[] = {2, 5, 1, 3};

	for (uint64_t leg = 0; leg < 4; leg++) {
		struct cluster tracked = resume(specs(6), TABLES, shard_counts[leg]);
		struct cluster twin = resume(specs(6), TABLES, shard_counts[leg]);
		uint64_t random = leg, twin_random = leg;

		for (int step = 0; step < 8; step++) {
			int count = leg + step ? step * 100 : 8000;
			pthread_t writer;

			churn(&tracked, count, &random);
			churn(&twin, count, &twin_random);

			uint64_t expected = full_digest(&twin);

			tracked.parent = tracked.number;
			cluster_cut(&tracked);
			churn(&tracked, 200, &random);
			pthread_create(&writer, NULL, write_shards, &tracked);
			churn(&tracked, 600, &random);
			pthread_join(writer, NULL);
			for (uint32_t shard = 0; shard < tracked.shard_count; shard++)
				ps_snapshot_free(tracked.snapshots[shard]);
			expect_ok(cluster_commit(&tracked, 1));
			churn(&twin, 200, &twin_random);
			churn(&twin, 600, &twin_random);

			struct cluster restored = resume(specs(6), TABLES, 4);

			cr_assert_eq(info_of(0).parent, tracked.number - 1);
			cr_assert_eq(digest_of(scratch, 0), expected, "leg %lu, step %d", leg, step);
			cr_assert_eq(full_digest(&restored), expected, "leg %lu, step %d", leg, step);
			cluster_free(&restored);
		}
		cluster_free(&tracked);
		cluster_free(&twin);
	}
}

Test(incremental, rows_that_had_expired_stay_gone_when_rows_live_longer)
{
	struct cluster first = resume(specs(6), TABLES, 1);
	uint64_t random = 1;

	churn(&first, 3000, &random);
	save_delta(&first);
	for (int step = 0; step < 7; step++)
		churn(&first, 5, &random);
	save_delta(&first);

	struct cluster second = resume(specs(1000), TABLES, 1);
	uint64_t live = ps_store_usage(first.stores[0][2]).rows;

	cr_expect(live > 0 && live < 40);
	cr_expect_eq(ps_store_usage(second.stores[0][2]).rows, live);
	save_delta(&second);
	cr_expect_eq(digest_of(scratch, 0), digest_of(scratch, first.number));
	cluster_free(&first);
	cluster_free(&second);
}

static void push_every(struct cluster *cluster, uint64_t stride, uint64_t end)
{
	static const float row[16] = {1};
	struct ps_update update;

	ps_store_begin_update(cluster->stores[0][0], 1, &update);
	for (uint64_t id = 0; id < end; id += stride)
		if (ps_sparse_update(cluster->stores[0][0], &update, &id, 1, row, false))
			cr_assert_fail("%s", til_last_error());
}

Test(incremental, deltas_are_small_and_keep_their_ancestors_until_they_outweigh_a_full_one)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.name = "a", .row_length = 16});
	struct cluster cluster = resume(&spec, 1, 1);
	uint64_t *numbers;
	size_t count;

	push_every(&cluster, 1, 20000);
	save_delta(&cluster);
	push_every(&cluster, 50, 20000);
	/* Ids that come and go between two checkpoints leave no trace. */
	for (uint64_t id = 100000; id < 200000; id++) {
		ps_sparse_pull(cluster.stores[0][0], &id, 1, (float[16]){0});
		ps_sparse_delete(cluster.stores[0][0], &id, 1);
	}
	save_delta(&cluster);
	cr_expect_lt(info_of(2).bytes, info_of(1).bytes / 40);

	for (uint64_t number = 3; number <= 6; number++) {
		push_every(&cluster, 2, 20000);
		cluster.parent = ps_checkpoint_choose_parent(scratch, cluster.number);
		cluster_save(&cluster);
		cr_expect_eq(info_of(0).parent, number == 5 ? 0 : number - 1);
		expect_ok(til_ps_saved_list(scratch, &numbers, &count));
		cr_expect_eq(numbers[0], number == 6 ? 5 : 1);
		free(numbers);
	}
	cluster_free(&cluster);
}

Test(incremental, a_failed_checkpoint_loses_no_change_and_a_new_table_of_an_old_name_is_whole)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.name = "a", .row_length = 16});
	struct cluster cluster = resume(&spec, 1, 1), replaced = resume(&spec, 1, 1);

	push_every(&cluster, 1, 500);
	save_delta(&cluster);
	push_every(&cluster, 3, 600);
	cluster.parent = 1;
	cluster_cut(&cluster);
	ps_snapshot_cancel(cluster.snapshots[0]);
	cr_assert_eq(cluster_write(&cluster), -ECANCELED);
	cluster_save(&cluster);
	cr_expect_eq(info_of(0).parent, 0);
	push_every(&cluster, 7, 700);
	save_delta(&cluster);
	replaced.parent = cluster.number;
	cr_expect_eq(digest_of(scratch, 0), full_digest(&cluster));

	push_every(&replaced, 1, 5);
	cluster_save(&replaced);
	cr_expect_eq(digest_of(scratch, 0), full_digest(&replaced));
	cluster_free(&cluster);
	cluster_free(&replaced);
}

Test(incremental, a_damaged_missing_or_replaced_ancestor_is_named_and_nothing_more_is_built_on_it)
{
	struct cluster cluster = resume(specs(6), TABLES, 1);
	struct ps_checkpoint_summary summary;
	struct til_ps_saved *saved;
	char first[PATH_MAX], second[PATH_MAX], away[PATH_MAX];
	uint64_t random = 1;

	for (int i = 0; i < 3; i++) {
		churn(&cluster, i ? 50 : 3000, &random);
		save_delta(&cluster);
	}
	cr_assert_eq(ps_checkpoint_choose_parent(scratch, 3), 3);
	ps_folder_path(first, scratch, 1, PS_FOLDER_WHOLE);
	ps_folder_path(second, scratch, 2, PS_FOLDER_WHOLE);
	ps_path_format(away, "%s/away", scratch);

	cr_assert(!rename(second, away));
	expect_error(ps_checkpoint_newest(scratch, &summary), -EBADMSG, "checkpoint-000002, which is missing");
	cr_expect_eq(ps_checkpoint_choose_parent(scratch, 3), 0);
	cr_assert(!symlink(first, second));
	expect_error(ps_checkpoint_newest(scratch, &summary), -EBADMSG, "another checkpoint than the present");
	cr_assert(!unlink(second) && !rename(away, second));

	expect_ok(ps_checkpoint_open(scratch, 3, NULL, &saved));
	cr_assert(!truncate(in_scratch("checkpoint-000001/shard-0000.safetensors"), 2000));
	expect_error(til_ps_saved_verify(saved), -EBADMSG, "checkpoint-000001/shard-0000.safetensors is damaged");
	expect_ok(til_ps_saved_verify_own(saved));
	expect_error(ps_checkpoint_newest(scratch, &summary), -EBADMSG, "with any that build on it");
	cr_expect_eq(ps_checkpoint_choose_parent(scratch, 3), 0);
	til_ps_saved_close(saved);
	cluster_free(&cluster);
}
