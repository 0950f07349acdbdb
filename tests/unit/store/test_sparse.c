#include "store/index.h"
#include "tables.h"

#include <errno.h>
#include <math.h>

/* Counts, in rows of one int64. */
static struct ps_store *counters(uint64_t memory_limit, uint32_t flags)
{
	return store_of((struct til_ps_table_options){
	        .row_length = 1, .type = TIL_PS_INT64, .memory_limit = memory_limit, .flags = flags});
}

static int add(struct ps_store *store, const uint64_t *ids, size_t count, const void *amounts)
{
	struct ps_update update;

	ps_store_begin_update(store, 1, &update);
	return ps_sparse_update(store, &update, ids, count, amounts, false);
}

static int64_t count_of(struct ps_store *store, uint64_t id)
{
	int64_t count;

	if (ps_sparse_pull(store, &id, 1, &count))
		cr_assert_fail("%s", til_last_error());
	return count;
}

Test(sparse, no_row_is_lost_or_confused_while_the_table_grows)
{
	enum {
		SLICE = 250,
		SLICES = 2000
	};
	struct ps_store *store = counters(0, 0);
	uint64_t ids[SLICE], pulled[SLICE];

	for (int pass = 0; pass < 2; pass++) {
		for (uint64_t slice = 0; slice < SLICES; slice++) {
			/* Small, strided and top-heavy ids, with 0 and all ones among them. */
			for (uint64_t i = 0, n = slice * SLICE; i < SLICE; i++, n++)
				ids[i] = n % 3 == 0 ? n : n % 3 == 1 ? n << 40 : ~(n - 2);
			if (pass ? ps_sparse_pull(store, ids, SLICE, pulled) || memcmp(pulled, ids, sizeof(ids))
			         : add(store, ids, SLICE, ids))
				cr_assert_fail("pass %d, slice %lu: %s", pass, slice, til_last_error());
		}
	}
	cr_expect_eq(ps_store_usage(store).rows, SLICE * SLICES);
	cr_expect_leq(ps_store_usage(store).bytes, SLICE * SLICES * (16 + PS_INDEX_BYTES_PER_ID + 1));
	ps_store_destroy(store);
}

Test(sparse, a_new_id_repeated_in_one_unaligned_pull_makes_one_row)
{
	struct ps_store *store = store_of(
	        (struct til_ps_table_options){.row_length = 3, .initializer = TIL_PS_NORMAL, .initial_scale = 1});
	char ids[1 + 3 * 8], rows[1 + 3 * 12];

	memcpy(ids + 1, (uint64_t[]){9, 4, 9}, 24);
	expect_ok(ps_sparse_pull(store, ids + 1, 3, rows + 1));
	cr_expect_arr_eq(rows + 1, rows + 25, 12);
	cr_expect_arr_neq(rows + 1, rows + 13, 12);
	cr_expect_eq(ps_store_usage(store).rows, 2);
	ps_store_destroy(store);
}

Test(sparse, a_new_row_depends_on_its_id_and_the_seed_alone)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){
	        .row_length = 300, .initializer = TIL_PS_UNIFORM, .initial_mean = 5, .initial_scale = 0.5, .seed = 1});
	struct ps_store *stores[] = {store_on(&spec, 0, 1), store_on(&spec, ps_shard_of_id(77, 5), 5),
	                             (spec.options.seed++, store_on(&spec, 0, 1))};
	float rows[3][300];

	expect_ok(ps_sparse_pull(stores[0], &(uint64_t){1}, 1, rows[0]));
	for (int i = 0; i < 3; i++) {
		expect_ok(ps_sparse_pull(stores[i], &(uint64_t){77}, 1, rows[i]));
		ps_store_destroy(stores[i]);
	}
	cr_expect_arr_eq(rows[0], rows[1], sizeof(rows[0]));
	cr_expect_arr_neq(rows[0], rows[2], sizeof(rows[0]));
	for (int i = 0; i < 300; i++)
		cr_assert(fabsf(rows[0][i] - 5) <= 0.5f);
}

Test(sparse, at_its_limit_a_table_refuses_new_rows_and_keeps_serving_the_old)
{
	struct ps_store *store = counters(10000, 0);
	uint64_t ids[1000];

	for (uint64_t i = 0; i < 1000; i++)
		ids[i] = i + 1;
	expect_error(add(store, ids, 1000, ids), -ENOSPC, "memory limit of 10000 bytes");

	struct ps_store_usage usage = ps_store_usage(store);

	cr_expect(usage.bytes <= 10000 && usage.bytes > 8000, "%lu bytes", usage.bytes);
	expect_ok(add(store, ids, usage.rows, ids));
	for (uint64_t id = 1; id <= usage.rows; id++)
		cr_assert_eq(count_of(store, id), 2 * (int64_t)id, "the ids before the refused one were applied");
	ps_store_destroy(store);
}

Test(sparse, a_limit_too_small_for_one_row_is_refused_with_the_least_that_works)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.row_length = 16, .memory_limit = 100});
	struct ps_store *store;

	expect_error(ps_store_create(&spec, &(struct ps_store_place){.shard_count = 2}, &store), -EINVAL,
	             "at least 194");
}

Test(sparse, eviction_keeps_the_rows_in_use_and_the_memory_flat)
{
	enum {
		HOT = 100,
		COLD = 100,
		ROUNDS = 3000,
		LIMIT = 100000
	};
	struct ps_store *store = counters(LIMIT, TIL_PS_EVICT);
	uint64_t ids[HOT + COLD], ones[HOT + COLD], next_cold = HOT;

	for (int round = 0; round < ROUNDS; round++) {
		for (uint64_t i = 0; i < HOT + COLD; i++) {
			ids[i] = i % 2 ? next_cold++ : i / 2;
			ones[i] = 1;
		}
		if (add(store, ids, HOT + COLD, ones))
			cr_assert_fail("%s", til_last_error());
	}

	struct ps_store_usage usage = ps_store_usage(store);

	cr_expect_leq(usage.bytes, LIMIT);
	cr_expect_eq(usage.rows + usage.evictions, next_cold, "only cold rows were made again");
	for (uint64_t id = 0; id < HOT; id++)
		cr_assert_eq(count_of(store, id), ROUNDS, "hot row %lu", id);
	cr_expect_eq(count_of(store, next_cold - 1), 1);
	cr_expect_eq(count_of(store, HOT), 0, "an evicted row starts again");
	ps_store_destroy(store);
}

Test(sparse, reads_change_neither_the_rows_nor_the_choice_of_victims)
{
	struct ps_store *stores[] = {counters(20000, TIL_PS_EVICT), counters(20000, TIL_PS_EVICT)};
	uint64_t ids[3000], read[2][3000];

	for (uint64_t i = 0; i < 3000; i++)
		ids[i] = i + 1;
	for (size_t at = 0; at < 3000; at += 100) {
		for (int i = 0; i < 2; i++)
			expect_ok(add(stores[i], ids + at, 100, ids + at));
		ps_sparse_read(stores[0], ids, 200, read[0]);
		ps_sparse_read(stores[0], ids + 2000, 1000, read[0]);
	}
	for (int i = 0; i < 2; i++)
		ps_sparse_read(stores[i], ids, 3000, read[i]);
	cr_expect_arr_eq(read[0], read[1], sizeof(read[0]));
	cr_expect(read[0][0] == 0 && read[0][2999] == 3000, "the first row was evicted, and the last was not");
	cr_expect_eq(ps_store_usage(stores[0]).evictions, ps_store_usage(stores[1]).evictions);
	for (int i = 0; i < 2; i++)
		ps_store_destroy(stores[i]);
}

Test(sparse, a_request_longer_than_an_evicting_table_never_gets_another_ids_row)
{
	for (uint64_t limit = 41; limit < 9000; limit = limit * 3 / 2) {
		struct ps_store *store = counters(limit, TIL_PS_EVICT);
		uint64_t ids[500], pulled[500], seed = limit;

		for (int round = 0; round < 40; round++) {
			for (size_t i = 0; i < 500; i++)
				ids[i] = next_random(&seed) % (limit / 20) + 1;
			expect_ok(round % 2 ? ps_sparse_pull(store, ids, 500, pulled)
			                    : ps_sparse_set(store, ids, 500, ids));
			for (size_t i = 0; round % 2 && i < 500; i++)
				if (pulled[i] && pulled[i] != ids[i])
					cr_assert_fail("limit %lu: id %lu got the row of %lu", limit, ids[i],
					               pulled[i]);
		}
		ps_store_destroy(store);
	}
}

Test(index, follows_a_plain_array_through_long_chains_of_colliding_ids)
{
	enum {
		IDS = 600
	};
	uint64_t ids[IDS], seed = 5;
	bool present[IDS] = {0};
	struct ps_index index;

	for (uint64_t id = 0, found = 0; found < IDS; id++)
		if (ps_hash_id(id) % 128 < 2)
			ids[found++] = id;
	cr_assert(ps_index_init(&index, IDS, -1));
	for (int turn = 0; turn < 20000; turn++) {
		uint32_t row = (uint32_t)(next_random(&seed) % IDS);

		if (ps_index_find(&index, ids[row]) != (present[row] ? row : PS_NO_ROW) || !ps_index_reserve(&index))
			cr_assert_fail("turn %d", turn);
		if (present[row])
			ps_index_remove(&index, ids[row]);
		else
			ps_index_insert(&index, ids[row], row);
		present[row] = !present[row];
	}
	cr_expect_leq(index.overflow_count, IDS / PS_BUCKET_SLOTS, "overflow buckets are used again");
	ps_index_free(&index);
}
