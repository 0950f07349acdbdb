/* A shard's stores, frozen for a checkpoint. */
#include "shard_file.h"
#include "store/helper.h"
#include "store/memory.h"

#include <errno.h>

/* It shares one mapping with the stores' shadow areas, which follow it, so that the lcore makes one system call. */
struct ps_snapshot {
	struct ps_helper_task unmapping;
	size_t mapped_bytes;
	atomic_bool cancelled;
	size_t count;
	struct ps_frozen stores[];
};

static void unmap(struct ps_helper_task *task)
{
	struct ps_snapshot *snapshot = (struct ps_snapshot *)task;

	ps_memory_unmap(snapshot, snapshot->mapped_bytes);
}

int ps_snapshot_cut_after(struct ps_store *const *stores, size_t count, uint64_t number, uint64_t parent,
                          struct ps_snapshot **snapshot)
{
	size_t own_bytes = sizeof(**snapshot), bytes = 0;

	for (size_t i = 0; i < count; i++) {
		if (ps_store_is_frozen(stores[i]))
			return til_fail(-EBUSY, "table \"%s\" is still being saved by the previous checkpoint",
			                ps_store_spec(stores[i])->name);
		for (const struct ps_store *store = stores[i]; store; store = ps_store_counters(store)) {
			own_bytes += sizeof(struct ps_frozen);
			bytes += ps_store_shadow_bytes(store);
		}
	}
	bytes += own_bytes;

	struct ps_snapshot *made = ps_memory_map(bytes, -1, PS_MEMORY_SPARSE);

	if (!made)
		return til_fail(-ENOMEM,
		                "the system refuses the %zu MiB of address space that a checkpoint needs; "
		                "raise `ulimit -v`, or allow overcommit",
		                (bytes >> 20) + 1);
	made->unmapping.run = unmap;
	made->mapped_bytes = bytes;

	char *shadow = (char *)made + own_bytes;

	for (size_t i = 0; i < count; i++) {
		for (struct ps_store *store = stores[i]; store; store = ps_store_counters(store)) {
			ps_store_freeze(store, shadow, (struct ps_series){number, parent},
			                &made->stores[made->count++]);
			shadow += ps_store_shadow_bytes(store);
		}
	}
	*snapshot = made;
	return 0;
}

void ps_snapshot_cancel(struct ps_snapshot *snapshot)
{
	snapshot->cancelled = true;
}

void ps_snapshot_free(struct ps_snapshot *snapshot)
{
	if (!snapshot)
		return;
	for (size_t i = 0; i < snapshot->count; i++)
		ps_store_thaw(&snapshot->stores[i]);
	ps_helper_post(&snapshot->unmapping);
}

static int read_items(void *frozen, struct ps_item_block *block)
{
	return ps_frozen_read(frozen, block);
}

static void read_deleted(void *frozen, uint64_t first, size_t count, uint64_t *ids)
{
	ps_frozen_read_deleted(frozen, first, count, ids);
}

int ps_snapshot_write(struct ps_snapshot *snapshot, const char *dir, uint64_t number, uint32_t shard, char **receipt)
{
	struct ps_part_source *sources = calloc(snapshot->count + 1, sizeof(*sources));

	ps_helper_start();
	for (size_t i = 0; sources && i < snapshot->count; i++) {
		struct ps_frozen *frozen = &snapshot->stores[i];
		struct ps_part part = {
		        .first_item = frozen->first_item,
		        .item_count = frozen->item_count,
		        .steps = frozen->steps,
		        .learning_rate = frozen->learning_rate,
		        .is_delta = frozen->is_delta,
		        .deleted_count = frozen->deleted_count,
		        .live_rows = frozen->live_rows,
		};

		sources[i] = (struct ps_part_source){frozen->spec, part, read_items, read_deleted, frozen};
	}

	int status = sources ? ps_shard_file_write(sources, snapshot->count, dir, number, shard, &snapshot->cancelled,
	                                           receipt)
	                     : ps_fail_memory();

	for (size_t i = 0; i < snapshot->count; i++)
		ps_frozen_abandon(&snapshot->stores[i]);
	free(sources);
	return status;
}
