/* Starting a job from a checkpoint, on any number of shards. */
#include "manifest.h"
#include "store/frozen.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <tillite/background.h>

/* Every table on every shard needs the same manifest, so the latest one stays open. */
static struct {
	pthread_rwlock_t lock;
	struct til_ps_saved *saved;
	struct stat identity;
} latest = {.lock = PTHREAD_RWLOCK_INITIALIZER};

static int advise(int status)
{
	if (status != -EBADMSG)
		return status;
	return til_fail(status,
	                "%s; to resume from the checkpoint before it, move its folder away, with any that build on it",
	                til_last_error());
}

static bool is_latest(const char *folder, const struct stat *identity)
{
	return latest.saved && !strcmp(latest.saved->folder, folder) && latest.identity.st_ino == identity->st_ino &&
	       latest.identity.st_size == identity->st_size &&
	       !memcmp(&latest.identity.st_ctim, &identity->st_ctim, sizeof(identity->st_ctim));
}

/* On success the caller holds the lock, and latest.saved is that checkpoint. */
static int hold_checkpoint(const char *dir, uint64_t number)
{
	char folder[PATH_MAX], path[PATH_MAX];
	struct stat identity = {0};

	if (ps_folder_path(folder, dir, number, PS_FOLDER_WHOLE) ||
	    ps_path_format(path, "%s/" PS_MANIFEST_NAME, folder))
		return -ENAMETOOLONG;
	stat(path, &identity);
	pthread_rwlock_rdlock(&latest.lock);
	if (is_latest(folder, &identity))
		return 0;
	pthread_rwlock_unlock(&latest.lock);

	struct til_ps_saved *saved;
	int status = til_ps_saved_open(dir, number, &saved);

	if (status == -ENOENT)
		til_fail(status, "%s; every server must see the same checkpoint-dir", til_last_error());
	if (status)
		return status;
	pthread_rwlock_wrlock(&latest.lock);
	til_ps_saved_close(latest.saved);
	latest.saved = saved;
	latest.identity = identity;
	return 0;
}

static uint32_t first_virtual_shard(uint32_t shard, uint32_t shard_count)
{
	return (shard * PS_VIRTUAL_SHARDS + shard_count - 1) / shard_count;
}

static bool overlaps(const struct ps_saved_table *table, const struct ps_part *part, const struct ps_store_place *place)
{
	if (!part->item_count && !part->deleted_count)
		return false;
	if (ps_spec_is_sparse(&table->spec))
		return first_virtual_shard(part->shard, table->part_count) <
		               first_virtual_shard(place->shard + 1, place->shard_count) &&
		       first_virtual_shard(place->shard, place->shard_count) <
		               first_virtual_shard(part->shard + 1, table->part_count);

	uint64_t length = ps_layout_of(&table->spec).item_length;

	return part->first_item * length < place->range.end &&
	       place->range.begin < (part->first_item + part->item_count) * length &&
	       place->range.begin < place->range.end;
}

/* A chain keeps rows that had expired. They must not come back in a job that lets rows live longer. */
static void drop_expired(const struct ps_saved_table *newest, const struct ps_layout *layout,
                         struct ps_item_block *block)
{
	size_t kept = 0;

	for (size_t i = 0; i < block->count; i++) {
		uint32_t last_step;

		memcpy(&last_step, block->columns[layout->column_count - 1] + i * sizeof(last_step), sizeof(last_step));
		if (ps_saved_row_is_expired(newest, block->ids[i], last_step))
			continue;
		for (uint32_t column = 0; column < layout->column_count; column++) {
			size_t bytes = layout->columns[column].bytes;

			memmove(block->columns[column] + kept * bytes, block->columns[column] + i * bytes, bytes);
		}
		block->ids[kept++] = block->ids[i];
	}
	block->count = kept;
}

static int delete_rows(void *store, const void *ids, size_t bytes)
{
	enum {
		IDS_PER_YIELD = 256
	};

	for (size_t done = 0, count = bytes / sizeof(uint64_t); done < count; done += IDS_PER_YIELD) {
		ps_sparse_delete(store, (const uint64_t *)ids + done, til_min(count - done, IDS_PER_YIELD));
		til_background_yield();
	}
	return 0;
}

/* The whole part is read, even if little of it belongs here, because only then can its checksums be checked. */
static int load_part(const struct ps_file *file, const struct ps_saved_table *table, const struct ps_part *part,
                     const struct ps_saved_table *newest, struct ps_store *store, const atomic_bool *cancelled)
{
	struct ps_tensor_reader readers[PS_TENSORS_MAX];
	struct ps_layout layout = ps_layout_of(&table->spec);
	struct ps_item_block block;
	int status = ps_item_block_init(&block, &table->spec, part->item_count);

	for (uint32_t i = 0; i < table->view.tensor_count; i++)
		ps_tensor_reader_init(&readers[i], file, table, part, i);
	for (uint64_t done = 0; !status && done < part->item_count; done += block.capacity) {
		block.count = til_min(part->item_count - done, block.capacity);
		if (cancelled && *cancelled)
			status = til_fail(-ECANCELED, "loading the checkpoint was cancelled");
		for (uint32_t i = 0; !status && i < layout.column_count; i++)
			status = ps_tensor_read(&readers[i], block.columns[i], block.count * layout.columns[i].bytes);
		if (!status && ps_spec_is_sparse(&table->spec))
			status = ps_tensor_read(&readers[layout.column_count], block.ids,
			                        block.count * sizeof(*block.ids));
		if (!status && newest->is_delta && newest->spec.options.expire_after)
			drop_expired(newest, &layout, &block);
		if (!status)
			status = ps_store_load(store, &block, part->first_item + done);
	}
	ps_item_block_free(&block);
	return status;
}

static void load_progress(const struct ps_saved_table *table, struct ps_store *store)
{
	const struct ps_store_place *place = ps_store_place(store);
	/* The shards of an async sparse table each count the pushes that reached them. */
	bool same_shards = ps_spec_is_sparse(&table->spec) && place->shard_count == table->part_count;

	ps_store_set_steps(store, same_shards ? table->parts[place->shard].steps : table->view.steps);
	/* A job that opens the table with another rate than last time means to use it. */
	if (ps_store_spec(store)->options.optimizer.learning_rate == table->spec.options.optimizer.learning_rate)
		ps_store_set_learning_rate(store, table->view.learning_rate);
}

/* Oldest first. An id that a delta both deletes and holds was made again, so its deletions come first. */
static int load_chain(const struct til_ps_saved *saved, const struct ps_saved_table *table,
                      const struct ps_saved_table *newest, struct ps_store *store)
{
	int status = table->is_delta ? load_chain(saved->parent, table->base, newest, store) : 0;

	for (const struct ps_part *part = table->parts; !status && part < table->parts + table->part_count; part++) {
		struct ps_file file;

		if (!overlaps(table, part, ps_store_place(store)) ||
		    (status = ps_saved_open_shard(saved, part->shard, &file)))
			continue;
		status = ps_part_stream_deleted(&file, table, part, delete_rows, store);
		if (!status)
			status = load_part(&file, table, part, newest, store, saved->cancelled);
		ps_file_close(&file);
	}
	return status;
}

static int load_table(const struct til_ps_saved *saved, const struct ps_saved_table *table, struct ps_store *store)
{
	int status = ps_spec_compare_stored(&table->spec, saved->folder, ps_store_spec(store), "this job");

	if (status || (status = load_chain(saved, table, table, store)))
		return status;
	load_progress(table, store);
	/* With another expire_after, a delta could not tell which of the chain's rows are gone. */
	if (ps_store_spec(store)->options.expire_after == table->spec.options.expire_after)
		ps_store_set_checkpoint(store, saved->folder_number);
	return 0;
}

int ps_checkpoint_load(const struct til_ps_saved *saved, struct ps_store *store)
{
	const struct ps_saved_table *table = ps_saved_find(saved, ps_store_spec(store)->name);
	int status = table ? load_table(saved, table, store) : 0;

	if (!status && table && ps_store_counters(store))
		status = ps_checkpoint_load(saved, ps_store_counters(store));
	return status < 0 ? status : table != NULL;
}

int ps_checkpoint_restore(const char *dir, uint64_t number, struct ps_store *store)
{
	int status = hold_checkpoint(dir, number);

	if (status)
		return advise(status);
	status = ps_checkpoint_load(latest.saved, store);
	pthread_rwlock_unlock(&latest.lock);
	return advise(status);
}

/* The summary takes the positions. */
static int summarize(struct til_ps_saved *saved, uint64_t number, struct ps_checkpoint_summary *summary)
{
	struct ps_table_spec *specs = calloc(saved->info.table_count + 1, sizeof(*specs));
	struct ps_state **states = calloc(saved->info.worker_count + 1, sizeof(struct ps_state *));
	int status = specs && states ? ps_states_load(saved, states) : ps_fail_memory();
	uint32_t count = 0;

	if (status || !specs) {
		ps_checkpoint_summary_free(&(struct ps_checkpoint_summary){
		        .worker_count = saved->info.worker_count, .states = states, .tables = specs});
		return status;
	}
	for (uint32_t i = 0; i < saved->info.table_count; i++)
		if (!ps_spec_is_counters(&saved->tables[i].spec))
			specs[count++] = saved->tables[i].spec;
	*summary = (struct ps_checkpoint_summary){
	        .number = number,
	        .step = saved->info.step,
	        .worker_count = saved->info.worker_count,
	        .positions = saved->positions,
	        .states = states,
	        .table_count = count,
	        .tables = specs,
	};
	saved->positions = NULL;
	saved->info.worker_count = 0;
	return 0;
}

int ps_checkpoint_newest(const char *dir, struct ps_checkpoint_summary *summary)
{
	struct til_ps_saved *saved;
	uint64_t *numbers;
	size_t count;
	int status = til_ps_saved_list(dir, &numbers, &count);
	uint64_t number = count ? numbers[count - 1] : 0;

	free(numbers);
	*summary = (struct ps_checkpoint_summary){0};
	if (status == -ENOENT)
		return 0;
	if (status)
		return status;
	if (!number && !til_ps_saved_open(dir, 0, &saved)) {
		til_ps_saved_close(saved);
		return til_fail(-EINVAL, "%s is one checkpoint; set checkpoint-dir to the folder that holds it", dir);
	}
	if (!number)
		return 0;
	status = til_ps_saved_open(dir, number, &saved);
	if (status)
		return advise(status);
	status = ps_saved_verify_headers(saved);
	if (!status)
		status = summarize(saved, number, summary);
	til_ps_saved_close(saved);
	return status ? advise(status) : 1;
}

void ps_checkpoint_summary_free(struct ps_checkpoint_summary *summary)
{
	for (uint32_t rank = 0; summary->positions && rank < summary->worker_count; rank++)
		free(summary->positions[rank].data);
	for (uint32_t rank = 0; summary->states && rank < summary->worker_count; rank++)
		ps_state_assign(&summary->states[rank], NULL);
	free(summary->positions);
	free(summary->states);
	free(summary->tables);
	*summary = (struct ps_checkpoint_summary){0};
}
