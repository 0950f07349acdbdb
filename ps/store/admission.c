/*
 * Giving an id a row only once it has been pushed often enough. The counts are the rows of a second sparse store,
 * which evicts at its own memory limit, expires as the table does, and is saved as a table of its own.
 */
#include "sparse.h"

#define DEFAULT_MEMORY_BYTES (UINT64_C(32) << 20)
/* Holds a whole batch, so that no push evicts its own counters. */
#define LEAST_SHARD_BYTES (UINT64_C(64) * PS_BATCH)

int ps_admission_init(struct ps_store *store)
{
	const struct til_ps_table_options *options = &store->spec.options;
	struct ps_table_spec spec = ps_spec_of_counters(&store->spec);
	uint64_t bytes = options->admit_memory ? options->admit_memory : DEFAULT_MEMORY_BYTES;

	if (options->admit_after == 1 || store->place.read_only)
		return 0;
	if (!options->admit_memory && options->memory_limit)
		bytes = til_min(bytes, options->memory_limit);
	spec.options.memory_limit = til_max(bytes, LEAST_SHARD_BYTES * store->place.shard_count);
	return ps_store_create(&spec, &store->place, &store->counters);
}

int ps_admission_count_push(struct ps_store *store, const void *ids, size_t count, bool *is_refused)
{
	struct ps_store *counters = store->counters;
	uint8_t absent[PS_BATCH];
	uint64_t new_ids[PS_BATCH];
	uint32_t counts[PS_BATCH];
	struct ps_batch batch;
	size_t absent_count = ps_rows_find(store, ids, count, &batch, absent), admitted_count = 0;

	if (!counters || !absent_count)
		return (int)absent_count;
	for (size_t i = 0; i < absent_count; i++) {
		new_ids[i] = ps_id_at(ids, absent[i]);
		counts[i] = 1;
	}

	int status = ps_sparse_update(counters, &counters->scalars, new_ids, absent_count, counts, true);

	if (status)
		return status;
	ps_sparse_read(counters, new_ids, absent_count, counts);
	for (size_t i = 0; i < absent_count; i++) {
		is_refused[absent[i]] = counts[i] < store->spec.options.admit_after;
		if (!is_refused[absent[i]])
			new_ids[admitted_count++] = new_ids[i];
	}
	ps_sparse_delete(counters, new_ids, admitted_count);
	return (int)admitted_count;
}
