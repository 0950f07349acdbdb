/* Deleting, listing, admitting and expiring rows. */
#include "store/internal.h"
#include "tables.h"

#include <errno.h>

enum {
	IDS = 3000,
	MOST_PER_REQUEST = 600
};

/* What docs/sparse-tables.md promises, with no sweep: an expired row goes at once. */
struct model {
	struct til_ps_table_options options;
	uint64_t step;
	struct model_row {
		bool exists;
		int64_t value;
		uint32_t pushes; /* Towards admission. */
		uint64_t last_step;
	} rows[IDS];
};

static void model_make(struct model *model, uint64_t id)
{
	if (!model->rows[id].exists)
		model->rows[id] = (struct model_row){true, (int64_t)model->options.initial_mean, 0, model->step};
}

static void model_push(struct model *model, const uint64_t *ids, size_t count)
{
	model->step++;
	for (size_t i = 0; i < count; i++) {
		struct model_row *row = &model->rows[ids[i]];

		if (row->exists || ++row->pushes >= model->options.admit_after)
			model_make(model, ids[i]);
		row->value += (int64_t)ids[i];
		row->last_step = model->step;
	}
	for (size_t id = 0; model->options.expire_after && id < IDS; id++)
		if (model->step - model->rows[id].last_step >= model->options.expire_after)
			model->rows[id] = (struct model_row){0};
}

static int push(struct ps_store *store, const uint64_t *ids, size_t count)
{
	struct ps_update update;

	ps_store_begin_update(store, 1, &update);
	return ps_sparse_update(store, &update, ids, count, ids, false);
}

static void do_random_request(struct ps_store *store, struct model *model, uint64_t *seed)
{
	uint64_t ids[MOST_PER_REQUEST], values[MOST_PER_REQUEST], kind = next_random(seed) % 8,
	                                                          first = next_random(seed);
	size_t count = next_random(seed) % MOST_PER_REQUEST;

	/* Only a push needs distinct ids. */
	for (size_t i = 0; i < count; i++)
		ids[i] = (kind > 2 ? first % IDS + 7 * i : next_random(seed)) % IDS;
	if (kind > 2) {
		expect_ok(push(store, ids, count));
		model_push(model, ids, count);
	} else if (kind == 2) {
		expect_ok(ps_sparse_pull(store, ids, count, values));
		for (size_t i = 0; !model->options.admit_after && i < count; i++)
			model_make(model, ids[i]);
	} else if (kind == 1) {
		expect_ok(ps_sparse_set(store, ids, count / 4, ids));
		for (size_t i = 0; i < count / 4; i++)
			model->rows[ids[i]] = (struct model_row){true, (int64_t)ids[i], 0, model->step};
	} else {
		ps_sparse_delete(store, ids, count);
		for (size_t i = 0; i < count; i++)
			model->rows[ids[i]] = (struct model_row){0};
	}
}

static void expect_as_model(const struct ps_store *store, const struct model *model, int turn)
{
	uint64_t ids[IDS], cursor = UINT64_MAX, rows = 0;
	int64_t values[IDS];
	int times_listed[IDS] = {0};

	while (cursor)
		for (size_t count = ps_sparse_list(store, &cursor, 100, ids); count--;)
			times_listed[ids[count]]++;
	for (uint64_t id = 0; id < IDS; id++)
		ids[id] = id;
	ps_sparse_read(store, ids, IDS, values);
	for (uint64_t id = 0; id < IDS; id++) {
		const struct model_row *row = &model->rows[id];

		if (times_listed[id] != row->exists || values[id] != (row->exists ? row->value : 5))
			cr_assert_fail("turn %d, id %lu: listed %d times with %ld; the model has %d with %ld", turn, id,
			               times_listed[id], values[id], row->exists, row->value);
		rows += row->exists;
	}
	if (ps_store_usage(store).rows != rows)
		cr_assert_fail("turn %d: %lu rows, not %lu", turn, ps_store_usage(store).rows, rows);
}

Test(row_life, random_requests_follow_the_model_under_every_mix_of_options)
{
	static const uint32_t admit_after[] = {0, 1, 3}, expire_after[] = {0, 1, 9};
	static struct model model;

	for (uint64_t mix = 0, seed = 1; mix < 9; mix++) {
		model = (struct model){.options = {.row_length = 1,
		                                   .type = TIL_PS_INT64,
		                                   .initial_mean = 5,
		                                   .admit_after = admit_after[mix % 3],
		                                   .expire_after = expire_after[mix / 3]}};

		struct ps_store *store = store_of(model.options);

		/* The 32 bits of a row's last step wrap around on the way. */
		ps_store_set_steps(store, model.step = UINT32_MAX - 50);
		for (int turn = 0; turn < 300; turn++) {
			do_random_request(store, &model, &seed);
			expect_as_model(store, &model, turn);
		}
		ps_store_destroy(store);
	}
}

Test(row_life, a_listing_misses_no_row_while_others_are_deleted)
{
	struct ps_store *store = store_of((struct til_ps_table_options){.row_length = 1, .type = TIL_PS_INT64});
	uint64_t ids[IDS], cursor = UINT64_MAX, seed = 1;
	bool listed[IDS] = {0};

	for (uint64_t id = 0; id < IDS; id++)
		ids[id] = id;
	expect_ok(push(store, ids, IDS));
	while (cursor) {
		for (size_t count = ps_sparse_list(store, &cursor, 20, ids); count--;)
			listed[ids[count]] = true;
		for (int i = 0; i < 40; i++)
			ps_sparse_delete(store, &(uint64_t){next_random(&seed) % IDS | 1}, 1);
	}
	for (uint64_t id = 0; id < IDS; id += 2)
		cr_assert(listed[id], "id %lu", id);
	ps_store_destroy(store);
}

enum {
	LIMIT_ROWS = 16000,
	LIVE_ROWS = LIMIT_ROWS - LIMIT_ROWS / 8
};

static struct ps_store *limited_store(uint64_t expire_after)
{
	return store_of((struct til_ps_table_options){
	        .row_length = 1, .type = TIL_PS_INT64, .expire_after = expire_after, .memory_limit = 49 * LIMIT_ROWS});
}

Test(row_life, a_full_table_makes_or_refuses_a_row_without_a_long_search)
{
	struct ps_store *store = limited_store(1);
	const struct ps_sparse *sparse = store->sparse;
	static uint64_t ids[LIVE_ROWS];
	uint64_t seed = 1, value;

	for (uint64_t id = 0; id < LIVE_ROWS; id++)
		ids[id] = id;
	/* In each step one row expires, somewhere. It still counts in that step, so it leaves no room. */
	for (uint64_t new_id = LIVE_ROWS; new_id < LIVE_ROWS + 100; new_id++) {
		uint32_t hand = sparse->expiry.hand;

		expect_ok(push(store, ids, LIVE_ROWS - 1));
		if (new_id > LIVE_ROWS)
			expect_error(ps_sparse_pull(store, &new_id, 1, &value), -ENOSPC, "with 14000 rows");
		cr_assert_leq(sparse->expiry.hand - hand, 64, "rows looked at");
		ids[next_random(&seed) % (LIVE_ROWS - 1)] = new_id;
	}
	ps_store_destroy(store);
}

Test(row_life, expired_rows_never_take_the_room_of_new_ones_wherever_they_lie)
{
	struct ps_store *store = limited_store(1);
	static uint64_t ids[LIVE_ROWS];
	uint64_t seed = 1, new_id = 1;

	for (int step = 0; step < 100; step++) {
		/* Some ids are replaced. Their rows count for this step, so together they fill the table exactly. */
		size_t replaced = step ? next_random(&seed) % (LIVE_ROWS / 2) : 0, count = LIVE_ROWS / 2;
		size_t first = next_random(&seed) % count;
		uint64_t value;

		for (size_t i = 0; i < (step ? replaced : count); i++)
			ids[(first + i) % count] = new_id++;
		expect_ok(push(store, ids, count));
		for (size_t i = count + replaced; i < LIVE_ROWS; i++)
			if (ps_sparse_pull(store, &(uint64_t){new_id++}, 1, &value))
				cr_assert_fail("step %d: %s", step, til_last_error());
		expect_error(ps_sparse_pull(store, &new_id, 1, &value), -ENOSPC, "memory limit");
		cr_assert_leq(store->sparse->row_count, LIMIT_ROWS);
		expect_ok(push(store, ids, count));
	}
	ps_store_destroy(store);
}

/* The memory that the store has ever asked for, which it never gives back. */
static uint64_t reserved_bytes(const struct ps_store *store)
{
	const struct ps_sparse *sparse = store->sparse;
	const struct ps_array *arrays[] = {&sparse->rows,   &sparse->ids,           &sparse->bitmap,
	                                   &sparse->stamps, &sparse->index.buckets, &sparse->index.overflow};
	uint64_t bytes = store->counters ? reserved_bytes(store->counters) : 0;

	for (size_t i = 0; i < sizeof(arrays) / sizeof(arrays[0]); i++)
		bytes += arrays[i]->usable * arrays[i]->stride;
	return bytes;
}

Test(row_life, memory_stays_level_under_endless_churn)
{
	enum {
		NEW = 100,
		HOT = 100,
		LIFE = 50,
		STEPS = 3000
	};
	const struct til_ps_table_options cases[] = {
	        {0}, /* Deletes. */
	        {.expire_after = LIFE},
	        {.admit_after = 3, .admit_memory = 200000},
	        {.admit_after = 2, .expire_after = LIFE},
	        {.flags = TIL_PS_EVICT, .memory_limit = 200000, .admit_after = 2},
	        {.flags = TIL_PS_EVICT, .memory_limit = 200000, .expire_after = 10 * LIFE},
	};

	for (size_t index = 0; index < sizeof(cases) / sizeof(cases[0]); index++) {
		struct til_ps_table_options options = cases[index];
		uint64_t ids[HOT + 2 * NEW], early_bytes = 0;
		int64_t hot_value;

		options.row_length = 1;
		options.type = TIL_PS_INT64;

		struct ps_store *store = store_of(options);

		for (uint64_t step = 1; step <= STEPS; step++) {
			/* Each new id is pushed in two steps, and never again. */
			for (uint64_t i = 0; i < HOT + 2 * NEW; i++)
				ids[i] = i < HOT ? i : step * NEW + i;
			if (push(store, ids, HOT + 2 * NEW))
				cr_assert_fail("%s", til_last_error());
			for (uint64_t i = 0; !index && step > LIFE && i < NEW; i++)
				ps_sparse_delete(store, &(uint64_t){(step - LIFE) * NEW + HOT + i}, 1);
			if (step == STEPS / 10)
				early_bytes = reserved_bytes(store);
		}
		cr_expect_leq(reserved_bytes(store), early_bytes + early_bytes / 20, "case %zu", index);
		cr_expect_leq(ps_store_usage(store).bytes, 400000, "case %zu", index);
		ps_sparse_read(store, &(uint64_t){1}, 1, &hot_value);
		cr_expect_eq(hot_value, STEPS - (options.admit_after ? options.admit_after - 1 : 0), "case %zu", index);
		ps_store_destroy(store);
	}
}
