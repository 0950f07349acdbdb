/* A shard's rows of a sparse table, and the requests on them. */
#include "sparse.h"

#include "changes.h"
#include "initial.h"
#include "protocol/layout.h"
#include "reduce.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <tillite/background.h>

static bool init_options(struct ps_store *store)
{
	const struct til_ps_table_options *options = &store->spec.options;
	struct ps_sparse *sparse = store->sparse;

	if (options->expire_after && !ps_expiry_init(&sparse->expiry, (uint32_t)options->expire_after))
		return false;
	return !options->storage || ps_storage_init(store);
}

int ps_sparse_init(struct ps_store *store)
{
	uint64_t limit = store->spec.options.memory_limit;
	size_t stride = (store->layout.item_bytes + store->state_size - 1) / store->state_size * store->state_size;
	uint64_t row_cost = stride + sizeof(uint64_t) + PS_INDEX_BYTES_PER_ID + 1;
	uint64_t capacity = limit ? til_min(limit / store->place.shard_count / row_cost, PS_ROWS_MAX) : PS_ROWS_MAX;
	uint64_t words = capacity / PS_WORD_BITS + 1;
	int node = store->place.numa_node;

	if (!capacity)
		return til_fail(-EINVAL,
		                "table \"%s\": a memory_limit of %" PRIu64
		                " bytes holds no row; raise it to at least %" PRIu64,
		                store->spec.name, limit, row_cost * store->place.shard_count);

	struct ps_sparse *sparse = store->sparse = calloc(1, sizeof(*sparse));
	bool evicts = store->spec.options.flags & TIL_PS_EVICT;

	if (!sparse || !ps_index_init(&sparse->index, capacity, node) ||
	    !ps_array_init(&sparse->rows, stride, capacity, node) ||
	    !ps_array_init(&sparse->ids, sizeof(uint64_t), capacity, node) ||
	    !ps_array_init(&sparse->bitmap, sizeof(uint64_t), words, node) ||
	    (evicts && !ps_array_init(&sparse->stamps, 1, capacity, node)) || !init_options(store))
		return til_blame_address_space(
		        til_fail(-ENOMEM, "no memory for table \"%s\"; add memory or servers", store->spec.name),
		        ps_memory_refused());
	sparse->capacity = (uint32_t)capacity;
	sparse->evicts = evicts;
	if (sparse->expiry.after && limit && !evicts)
		ps_expiry_set_aside_rows(sparse);
	return store->spec.options.admit_after ? ps_admission_init(store) : 0;
}

void ps_sparse_free(struct ps_store *store)
{
	struct ps_sparse *sparse = store->sparse;

	if (!sparse)
		return;
	ps_index_free(&sparse->index);
	ps_array_free(&sparse->rows);
	ps_array_free(&sparse->ids);
	ps_array_free(&sparse->bitmap);
	ps_array_free(&sparse->stamps);
	free(sparse->expiry.rows_by_age);
	free(sparse->wide_row);
	ps_changes_free(sparse->changes);
	ps_id_index_free(&sparse->touched.index);
	free(sparse);
}

/* Requests */

/* Copy the batch's values to @rows, in the table's type. */
static inline void gather_values(const struct ps_store *store, struct ps_batch *batch, char *rows)
{
	size_t length = store->layout.item_length, bytes = ps_row_bytes(&store->spec.options);

	if (store->layout.columns[0].type == store->spec.options.type && bytes % 4 == 0)
		store->kernels->gather(rows, batch->rows, batch->count, bytes);
	else if (store->sparse->wide_row)
		ps_storage_get(store, rows, batch->rows, batch->count);
	else
		for (size_t i = 0; i < batch->count; i++)
			store->pushed_kernels->narrow(rows + i * bytes, batch->rows[i], length);
}

/* What a pull would give if it made the row. */
static void read_initial_values(const struct ps_store *store, uint64_t id, char *row)
{
	enum {
		PIECE = 256
	};
	enum til_ps_type type = store->spec.options.type, stored_type = store->layout.columns[0].type;
	double wide[PIECE];
	uint16_t stored[PIECE];

	for (uint32_t at = 0; at < store->layout.item_length; at += PIECE) {
		size_t count = til_min(store->layout.item_length - at, PIECE);

		ps_initialize(&store->spec, wide, id, at, count);
		if (store->sparse->wide_row) {
			ps_narrow(stored, wide, count, stored_type);
			ps_widen(wide, stored, count, stored_type);
		}
		ps_narrow(row + at * ps_type_size(type), wide, count, type);
	}
}

static void read_batch(const struct ps_store *store, const void *ids, size_t count, char *rows, struct ps_batch *batch)
{
	uint8_t absent[PS_BATCH];
	size_t absent_count = ps_rows_find(store, ids, count, batch, absent);

	for (size_t i = 0; store->sparse->expiry.after && i < count; i++)
		if (batch->numbers[i] != PS_NO_ROW && ps_row_is_expired(store, batch->rows[i]))
			absent[absent_count++] = (uint8_t)i;
	gather_values(store, batch, rows);
	for (size_t i = 0; i < absent_count; i++)
		read_initial_values(store, ps_id_at(ids, absent[i]),
		                    rows + absent[i] * ps_row_bytes(&store->spec.options));
}

static const void *ids_from(const void *ids, size_t first)
{
	return (const char *)ids + first * sizeof(uint64_t);
}

void ps_sparse_read(const struct ps_store *store, const void *ids, size_t count, void *rows)
{
	struct ps_batch batch;

	for (size_t done = 0; done < count; done += PS_BATCH)
		read_batch(store, ids_from(ids, done), til_min(count - done, PS_BATCH),
		           (char *)rows + done * ps_row_bytes(&store->spec.options), &batch);
}

/* Before a pull or a set resolves the first of @count ids, in a table that expires. */
static void remove_expired(struct ps_store *store, const void *ids, size_t count)
{
	ps_expiry_sweep(store, ps_expiry_remove_named(store, ids, til_min(count, PS_BATCH), false));
}

int ps_sparse_pull(struct ps_store *store, const void *ids, size_t count, void *rows)
{
	struct ps_sparse *sparse = store->sparse;
	struct ps_batch batch;
	int status = 0;

	for (size_t done = 0; done < count && !status; done += batch.count) {
		char *to = (char *)rows + done * ps_row_bytes(&store->spec.options);

		if (store->spec.options.admit_after) {
			read_batch(store, ids_from(ids, done), til_min(count - done, PS_BATCH), to, &batch);
			if (sparse->evicts)
				ps_eviction_stamp(sparse, &batch);
			continue;
		}
		if (sparse->expiry.after)
			remove_expired(store, ids_from(ids, done), count - done);
		status = ps_rows_resolve(store, ids_from(ids, done), count - done, store->layout.columns[0].bytes,
		                         &batch);
		gather_values(store, &batch, to);
	}
	return status;
}

static ps_rows_fn *formula_of(const struct ps_store *store)
{
	return store->kernels->of[ps_state_type(store->spec.options.type)]->rows[store->formula];
}

static void renew(struct ps_store *store, char *row)
{
	if (!store->sparse->expiry.after)
		return;
	ps_expiry_uncount(store, row);
	ps_expiry_stamp(store, row);
}

/* How many of @count rows to update at once: they fit the scratch memory, and their gradients lie end to end. */
static size_t run_length(const struct ps_store *store, const uint8_t *places, size_t count, bool wide)
{
	size_t length = 1;

	if (store->sparse->wide_row)
		count = til_min(count, store->sparse->wide_row_count);
	if (!wide)
		count = til_min(count, store->scratch_items);
	while (length < count && places[length] == places[0] + length)
		length++;
	return length;
}

static void update_run(struct ps_store *store, const struct ps_update *update, const uint64_t *ids, char *const *rows,
                       size_t count, const char *gradients, bool wide)
{
	if (!wide) {
		store->pushed_kernels->widen(store->scratch, gradients, count * store->layout.item_length);
		gradients = store->scratch;
	}
	if (store->sparse->wide_row)
		ps_storage_update(store, update, ids, rows, count, gradients);
	else
		formula_of(store)(update, rows, count, gradients, store->layout.wide_bytes);
	for (size_t i = 0; store->sparse->expiry.after && i < count; i++)
		renew(store, rows[i]);
}

/* Update up to PS_BATCH rows of a table that has admit_after, expire_after or 16-bit storage. */
static int update_with_options(struct ps_store *store, const struct ps_update *update, const void *all_ids,
                               size_t all_count, const char *gradients, bool wide)
{
	size_t gradient_bytes = store->layout.wide_bytes / (wide ? 1 : 2), count = 0;
	bool expires = store->sparse->expiry.after, is_refused[PS_BATCH] = {0};
	int new_rows = expires ? (int)ps_expiry_remove_named(store, all_ids, all_count, true) : 0, status = 0;
	uint64_t ids[PS_BATCH];
	uint8_t places[PS_BATCH];
	struct ps_batch batch;

	if (store->spec.options.admit_after)
		new_rows = ps_admission_count_push(store, all_ids, all_count, is_refused);
	if (new_rows < 0)
		return new_rows;
	if (expires)
		ps_expiry_sweep(store, (size_t)new_rows);
	for (size_t i = 0; i < all_count; i++) {
		ids[count] = ps_id_at(all_ids, i);
		places[count] = (uint8_t)i;
		count += !is_refused[i];
	}
	for (size_t done = 0; done < count && !status; done += batch.count) {
		status = ps_rows_resolve_to_change(store, ids + done, count - done, &batch);
		for (size_t i = 0, run; i < batch.count; i += run) {
			run = run_length(store, &places[done + i], batch.count - i, wide);
			update_run(store, update, &ids[done + i], &batch.rows[i], run,
			           gradients + places[done + i] * gradient_bytes, wide);
		}
	}
	if (expires)
		ps_rows_publish_size(store);
	return status;
}

int ps_sparse_update(struct ps_store *store, const struct ps_update *update, const void *ids, size_t count,
                     const void *gradients, bool wide)
{
	size_t bytes = store->layout.wide_bytes;
	struct ps_batch batch;
	int status = 0;

	wide |= store->is_wide;
	for (size_t done = 0; done < count && !status; done += batch.count) {
		const char *from = (const char *)gradients + done * (wide ? bytes : bytes / 2);
		size_t most = wide ? count - done : til_min(count - done, store->scratch_items);

		if (store->has_row_options) {
			batch.count = til_min(count - done, PS_BATCH);
			status = update_with_options(store, update, ids_from(ids, done), batch.count, from, wide);
			continue;
		}
		status = ps_rows_resolve_to_change(store, ids_from(ids, done), most, &batch);
		if (!wide)
			store->pushed_kernels->widen(store->scratch, from, batch.count * store->layout.item_length);
		formula_of(store)(update, batch.rows, batch.count, wide ? from : store->scratch, bytes);
	}
	return status;
}

int ps_sparse_set(struct ps_store *store, const void *ids, size_t count, const void *rows)
{
	size_t length = store->layout.item_length, bytes = ps_row_bytes(&store->spec.options);
	struct ps_batch batch;
	int status = 0;

	for (size_t done = 0; done < count && !status; done += batch.count) {
		if (store->sparse->expiry.after)
			remove_expired(store, ids_from(ids, done), count - done);
		status = ps_rows_resolve_to_change(store, ids_from(ids, done), count - done, &batch);
		for (size_t i = 0; i < batch.count; i++) {
			const char *values = (const char *)rows + (done + i) * bytes;

			if (store->sparse->wide_row)
				ps_storage_set(store, batch.rows[i], values);
			else
				store->pushed_kernels->widen(batch.rows[i], values, length);
			renew(store, batch.rows[i]);
		}
		if (store->counters)
			ps_sparse_delete(store->counters, ids_from(ids, done), batch.count);
	}
	return status;
}

/* Copy the first @columns columns of item @index of @block to @row. */
static void copy_item(const struct ps_store *store, char *row, const struct ps_item_block *block, size_t index,
                      uint32_t columns)
{
	for (uint32_t column = 0; column < columns; column++) {
		size_t bytes = store->layout.columns[column].bytes;

		row = mempcpy(row, block->columns[column] + index * bytes, bytes);
	}
}

int ps_sparse_import(struct ps_store *store, const struct ps_item_block *block)
{
	uint32_t columns = store->layout.column_count - !!store->sparse->expiry.after;
	struct ps_batch batch;
	int status = 0;

	for (size_t done = 0; done < block->count && !status; done += batch.count) {
		if (store->sparse->expiry.after)
			remove_expired(store, block->ids + done, block->count - done);
		status = ps_rows_resolve_to_change(store, block->ids + done, block->count - done, &batch);
		for (size_t i = 0; i < batch.count; i++) {
			copy_item(store, batch.rows[i], block, done + i, columns);
			renew(store, batch.rows[i]);
		}
		if (store->counters)
			ps_sparse_delete(store->counters, block->ids + done, batch.count);
	}
	return status;
}

void ps_sparse_delete(struct ps_store *store, const void *ids, size_t count)
{
	for (size_t done = 0; done < count; done += PS_BATCH) {
		ps_rows_delete(store, ids_from(ids, done), til_min(count - done, PS_BATCH));
		if (store->counters)
			ps_rows_delete(store->counters, ids_from(ids, done), til_min(count - done, PS_BATCH));
	}
}

/* It goes from the last row to the first. A removal only ever lowers a row's number, so none is passed over. */
size_t ps_sparse_list(const struct ps_store *store, uint64_t *cursor, size_t most, uint64_t *ids)
{
	const struct ps_sparse *sparse = store->sparse;
	uint32_t end = (uint32_t)til_min(*cursor, sparse->row_count);
	size_t count = 0;

	*cursor = end - til_min(end, most);
	for (uint32_t row = (uint32_t)*cursor; row < end; row++)
		if (!sparse->expiry.after || !ps_row_is_expired(store, ps_array_at(&sparse->rows, row)))
			ids[count++] = *ps_id_of_row(sparse, row);
	return count;
}

/* Restoring */

static int load_rows(struct ps_store *store, const struct ps_item_block *block, const uint64_t *ids,
                     const size_t *places, size_t count)
{
	struct ps_batch batch;
	int status = ps_rows_resolve(store, ids, count, store->layout.item_bytes, &batch);

	for (size_t i = 0; i < batch.count; i++) {
		if (store->sparse->expiry.after)
			ps_expiry_uncount(store, batch.rows[i]);
		copy_item(store, batch.rows[i], block, places[i], store->layout.column_count);
		if (store->sparse->expiry.after)
			ps_expiry_count(store, batch.rows[i]);
	}
	ps_rows_publish_size(store);
	return status;
}

/* Rows spread differently over another cluster shape, so a shard takes all of its own even past its memory limit. */
int ps_sparse_load(struct ps_store *store, const struct ps_item_block *block)
{
	uint32_t capacity = store->sparse->capacity;
	int status = 0;

	store->sparse->capacity = PS_ROWS_MAX;
	ps_array_loading = true;
	for (size_t at = 0; at < block->count && !status;) {
		uint64_t ids[PS_BATCH];
		size_t places[PS_BATCH], count = 0;

		for (; at < block->count && count < PS_BATCH; at++) {
			ids[count] = block->ids[at];
			places[count] = at;
			count += ps_shard_of_id(ids[count], store->place.shard_count) == store->place.shard;
		}
		status = load_rows(store, block, ids, places, count);
		til_background_yield();
	}
	ps_array_loading = false;
	store->sparse->capacity = capacity;
	return status;
}
