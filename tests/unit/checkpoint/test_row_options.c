/* Checkpoints of tables with 16-bit storage, admission and expiry. */
#include "cluster.h"

TestSuite(row_options, .init = make_scratch, .fini = remove_scratch);

enum {
	TABLES = 5
};

/* The odd row lengths would misalign the tensors that follow 16-bit ones. */
static const struct ps_table_spec *specs(void)
{
	static struct ps_table_spec all[TABLES];
	const struct til_ps_table_options options[TABLES] = {
	        {.name = "a", .row_length = 3, .storage = TIL_PS_STORE_BFLOAT16},
	        {.name = "b", .row_length = 5, .storage = TIL_PS_STORE_FLOAT16, .admit_after = 2, .expire_after = 4},
	        {.name = "c", .row_length = 1, .admit_after = 3},
	        {.name = "d", .row_length = 3, .type = TIL_PS_FLOAT64, .expire_after = 3},
	        {.name = "e", .row_length = 1, .storage = TIL_PS_STORE_BFLOAT16, .type = TIL_PS_BFLOAT16},
	};

	for (int i = 0; i < TABLES; i++) {
		all[i] = spec_of(options[i]);
		all[i].options.optimizer = til_ps_optimizer_defaults(i % 2 ? TIL_PS_ADAM : TIL_PS_ROWWISE_ADAGRAD, 0.1);
	}
	return all;
}

static uint64_t row_count(const struct cluster *cluster, uint32_t table)
{
	uint64_t rows = 0;

	for (uint32_t shard = 0; shard < cluster->shard_count; shard++)
		rows += ps_store_usage(cluster->stores[shard][table]).rows;
	return rows;
}

Test(row_options, a_run_that_is_resumed_on_other_shards_ends_with_the_same_bits)
{
	static const uint32_t shard_counts[] = {3, 1, 8, 2};
	struct cluster unbroken = cluster_of(specs(), TABLES, 1);

	for (uint64_t leg = 0; leg < 4; leg++) {
		struct cluster resumed = cluster_of(specs(), TABLES, shard_counts[leg]);

		cr_assert_eq(cluster_restore(&resumed, scratch), leg > 0, "%s", til_last_error());
		for (uint64_t step = 5 * leg; step < 5 * leg + 5; step++) {
			for (uint32_t table = 0; table < TABLES; table++)
				cr_assert_eq(row_count(&resumed, table), row_count(&unbroken, table));
			cluster_step(&unbroken, step);
			cluster_step(&resumed, step);
		}
		cr_assert_eq(cluster_digest(&resumed), cluster_digest(&unbroken), "leg %lu", leg);
		cluster_save(&resumed);
		cluster_free(&resumed);
	}
	cluster_free(&unbroken);
}

Test(row_options, a_checkpoint_holds_the_live_rows_in_aligned_tensors_and_hides_the_counters)
{
	struct cluster cluster = cluster_of(specs(), TABLES, 3);
	struct ps_checkpoint_summary summary;
	struct til_ps_saved *saved;

	for (uint64_t step = 0; step < 9; step++)
		cluster_step(&cluster, step);
	cluster_save(&cluster);
	expect_ok(til_ps_saved_open(scratch, 0, &saved));
	expect_ok(til_ps_saved_verify(saved));
	cr_expect(saved->shards[0].cursor.narrow_offset || saved->shards[1].cursor.narrow_offset);
	for (uint32_t index = 0; index < TABLES; index++) {
		const struct ps_saved_table *table = ps_saved_find(saved, specs()[index].name);

		expect_ok(ps_spec_compare(&table->spec, "saved", &specs()[index], "opened"));
		cr_expect_eq(table->tensors[0].shape[0], row_count(&cluster, index));
		for (uint32_t i = 0; i < 3 * table->view.tensor_count; i++)
			cr_expect_eq(table->parts[i % 3].offsets[i / 3] % ps_type_size(table->tensors[i / 3].type), 0);
	}
	cr_expect(!til_ps_saved_is_internal(saved, 1) && til_ps_saved_is_internal(saved, 2),
	          "b, and then its counters");
	cr_assert_eq(ps_checkpoint_newest(scratch, &summary), 1);
	cr_expect_eq(summary.table_count, TABLES);
	ps_checkpoint_summary_free(&summary);
	til_ps_saved_close(saved);
	cluster_free(&cluster);
}

Test(row_options, a_store_without_optimizer_state_reads_the_same_rows)
{
	struct cluster cluster = cluster_of(specs(), TABLES, 1);

	for (uint64_t step = 0; step < 9; step++)
		cluster_step(&cluster, step);
	cluster_save(&cluster);
	for (uint32_t table = 0; table < TABLES; table++) {
		uint64_t ids[ID_COUNT], cursor = UINT64_MAX;
		size_t count = ps_sparse_list(cluster.stores[0][table], &cursor, ID_COUNT, ids);
		double rows[2][ID_COUNT * 3] = {0};
		struct ps_store *served;

		expect_ok(ps_store_create(&specs()[table],
		                          &(struct ps_store_place){0, 1, .numa_node = -1, .read_only = true}, &served));
		cr_assert_eq(ps_checkpoint_restore(scratch, cluster.number, served), 1, "%s", til_last_error());
		ps_sparse_read(cluster.stores[0][table], ids, count, rows[0]);
		ps_sparse_read(served, ids, count, rows[1]);
		cr_expect(count && ps_store_usage(served).rows == count && !memcmp(rows[0], rows[1], sizeof(rows[0])));
		ps_store_destroy(served);
	}
	cluster_free(&cluster);
}

Test(row_options, storage_and_expiry_cannot_be_switched_on_resume_but_their_numbers_may_change)
{
	struct ps_table_spec spec = specs()[1];
	struct cluster cluster = cluster_of(&spec, 1, 1);

	cluster_step(&cluster, 1);
	cluster_save(&cluster);
	cluster_free(&cluster);
	for (int change = 0; change < 3; change++) {
		spec = specs()[1];
		spec.options.storage = change == 0 ? TIL_PS_STORE_FULL : spec.options.storage;
		spec.options.expire_after = change == 1 ? 0 : 100;
		spec.options.admit_after = 0;
		cluster = cluster_of(&spec, 1, 1);
		if (change < 2)
			expect_error(cluster_restore(&cluster, scratch), -EEXIST, change ? "expire_after" : "storage");
		else
			cr_expect_eq(cluster_restore(&cluster, scratch), 1);
		cluster_free(&cluster);
	}
}
