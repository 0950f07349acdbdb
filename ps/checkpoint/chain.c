/*
 * Incremental checkpoints. A delta names its parent. Of a sparse table it may hold only the rows that have changed
 * since then, and the ids that have left. The checkpoints back to a full one are its chain.
 */
#include "manifest.h"
#include "protocol/id_index.h"
#include "store/frozen.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <string.h>
#include <unistd.h>

static int link_table(const struct til_ps_saved *saved, struct ps_saved_table *table)
{
	table->base = ps_saved_find(saved->parent, table->spec.name);
	if (!table->base || ps_spec_compare_stored(&table->base->spec, "", &table->spec, "") ||
	    table->tensors[0].shape[0] > table->base->tensors[0].shape[0] + table->stored_rows)
		return til_fail(-EBADMSG, "%s is damaged: the changes to table \"%s\" do not fit %s", saved->folder,
		                table->spec.name, saved->parent->folder);
	return 0;
}

static int open_parent(struct til_ps_saved *saved, const char *dir)
{
	char folder[PATH_MAX];
	int status = ps_folder_path(folder, dir, saved->parent_number, PS_FOLDER_WHOLE);

	if (status)
		return status;
	if (access(folder, F_OK) && errno == ENOENT)
		return til_fail(-EBADMSG, "%s holds only the changes since %s, which is missing", saved->folder,
		                folder);
	status = ps_saved_open_folder(folder, &saved->parent);
	if (!status && saved->parent->checksum != saved->parent_checksum)
		return til_fail(-EBADMSG, "%s holds only the changes since another checkpoint than the present %s",
		                saved->folder, folder);
	for (uint32_t i = 0; !status && i < saved->info.table_count; i++)
		if (saved->tables[i].is_delta)
			status = link_table(saved, &saved->tables[i]);
	return status;
}

int ps_chain_open(struct til_ps_saved *saved)
{
	char path[PATH_MAX];
	const char *name = strrchr(saved->folder, '/');

	if (!saved->parent_number)
		return 0;
	/* The folder may have been named as "." or through a link of another name. */
	if (name && !strncmp(name, "/checkpoint-", strlen("/checkpoint-")))
		memcpy(path, saved->folder, sizeof(path));
	else if (!realpath(saved->folder, path))
		return ps_fail_errno("open", saved->folder);

	const char *dir = dirname(path);
	unsigned deltas = 0;
	int status = 0;

	for (struct til_ps_saved *link = saved; !status && link->parent_number; link = link->parent)
		status = ++deltas > PS_DELTAS_MAX
		                 ? til_fail(-EBADMSG, "%s is damaged: its chain is too long", saved->folder)
		                 : open_parent(link, dir);
	return status;
}

uint64_t ps_checkpoint_choose_parent(const char *dir, uint64_t last)
{
	struct til_ps_saved *saved = NULL;
	uint64_t *numbers = NULL, delta_bytes = 0;
	size_t count;
	unsigned deltas = 0;
	/* ps_folder_publish() counts on a chain having no other checkpoint in between. */
	bool is_usable = last && !til_ps_saved_list(dir, &numbers, &count) && count && numbers[count - 1] == last &&
	                 !til_ps_saved_open(dir, last, &saved) && !ps_saved_verify_headers(saved);
	const struct til_ps_saved *link = saved;

	for (; is_usable && link->parent; link = link->parent, deltas++)
		delta_bytes += link->info.bytes;
	is_usable = is_usable && deltas < PS_DELTAS_MAX && delta_bytes < link->info.bytes;
	til_ps_saved_close(saved);
	free(numbers);
	return is_usable ? last : 0;
}

bool ps_saved_row_is_expired(const struct ps_saved_table *table, uint64_t id, uint32_t last_step)
{
	uint32_t now = (uint32_t)table->parts[ps_shard_of_id(id, table->part_count)].steps;

	return now - last_step >= table->spec.options.expire_after;
}

/* Reading one tensor of a table through its chain, from the newest checkpoint to the oldest. */
struct merge {
	const struct ps_saved_table *newest;
	uint32_t tensor;
	struct ps_id_index settled; /* The ids whose rows a newer checkpoint has given or deleted. */
	struct ps_item_block block;
	uint64_t rows_left;
	ps_tensor_sink_fn *sink;
	void *context;
};

/* Returns whether @id was settled before. If it was not, it is from now on, unless this is the oldest checkpoint. */
static bool settle(struct ps_id_index *settled, uint64_t id, bool is_oldest)
{
	uint32_t count = settled->count;

	return is_oldest ? ps_id_index_has(settled, id) : ps_id_index_add(settled, id) < count;
}

static int pass_rows_on(struct merge *merge, char *rows, size_t row_bytes, bool is_oldest)
{
	const struct ps_item_block *block = &merge->block;
	const struct ps_saved_table *newest = merge->newest;
	const char *last_steps =
	        newest->spec.options.expire_after ? block->columns[newest->view.tensor_count - 2] : NULL;
	size_t kept = 0;

	if (ps_id_index_reserve(&merge->settled, is_oldest ? 1 : block->count))
		return ps_fail_memory();
	for (size_t i = 0; i < block->count; i++) {
		uint32_t last_step = 0;

		if (last_steps)
			memcpy(&last_step, last_steps + i * sizeof(last_step), sizeof(last_step));
		if (!settle(&merge->settled, block->ids[i], is_oldest) &&
		    !(last_steps && ps_saved_row_is_expired(newest, block->ids[i], last_step)))
			memmove(rows + kept++ * row_bytes, rows + i * row_bytes, row_bytes);
	}
	if (kept > merge->rows_left)
		return -ERANGE;
	merge->rows_left -= kept;
	return merge->sink ? merge->sink(merge->context, rows, kept * row_bytes) : 0;
}

static int merge_rows(struct merge *merge, const struct ps_file *file, const struct ps_saved_table *table,
                      const struct ps_part *part)
{
	struct ps_item_block *block = &merge->block;
	struct ps_layout layout = ps_layout_of(&table->spec);
	uint32_t ids = layout.column_count;
	struct ps_tensor_reader readers[PS_TENSORS_MAX];
	int status = 0;

	for (uint32_t i = 0; i <= ids; i++)
		ps_tensor_reader_init(&readers[i], file, table, part, i);
	for (uint64_t done = 0; !status && done < part->item_count; done += block->count) {
		block->count = til_min(part->item_count - done, block->capacity);
		status = ps_tensor_read(&readers[ids], block->ids, block->count * sizeof(uint64_t));
		for (uint32_t i = 0; !status && i < ids; i++)
			if (i == merge->tensor || (table->spec.options.expire_after && i == ids - 1))
				status = ps_tensor_read(&readers[i], block->columns[i],
				                        block->count * layout.columns[i].bytes);
		if (!status && merge->tensor == ids)
			status = pass_rows_on(merge, (char *)block->ids, sizeof(uint64_t), !table->is_delta);
		else if (!status)
			status = pass_rows_on(merge, block->columns[merge->tensor], layout.columns[merge->tensor].bytes,
			                      !table->is_delta);
	}
	return status;
}

static int settle_deleted(void *settled, const void *ids, size_t bytes)
{
	if (ps_id_index_reserve(settled, bytes / sizeof(uint64_t)))
		return ps_fail_memory();
	for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
		ps_id_index_add(settled, ps_id_at(ids, i));
	return 0;
}

/* An id that a delta both deletes and holds was made again, so its rows count first. */
static int merge_checkpoint(struct merge *merge, const struct til_ps_saved *saved, const struct ps_saved_table *table)
{
	int status = 0;

	for (const struct ps_part *part = table->parts; !status && part < table->parts + table->part_count; part++) {
		struct ps_file file;

		if ((status = ps_saved_open_shard(saved, part->shard, &file)))
			break;
		status = merge_rows(merge, &file, table, part);
		if (!status)
			status = ps_part_stream_deleted(&file, table, part, settle_deleted, &merge->settled);
		ps_file_close(&file);
	}
	return status;
}

int ps_chain_stream(const struct til_ps_saved *saved, const struct ps_saved_table *table, uint32_t tensor,
                    ps_tensor_sink_fn *sink, void *context)
{
	struct merge merge = {.newest = table,
	                      .tensor = tensor,
	                      .rows_left = table->tensors[0].shape[0],
	                      .sink = sink,
	                      .context = context};
	const char *folder = saved->folder;
	int status = ps_item_block_init(&merge.block, &table->spec, UINT32_MAX);

	for (; !status && table; saved = saved->parent, table = table->base)
		status = merge_checkpoint(&merge, saved, table);
	ps_item_block_free(&merge.block);
	ps_id_index_free(&merge.settled);
	if (status == -ERANGE || (!status && merge.rows_left))
		return til_fail(-EBADMSG,
		                "%s is damaged: its chain gives table \"%s\" another number of rows than it lists",
		                folder, merge.newest->spec.name);
	return status;
}
