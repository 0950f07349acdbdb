/* One shard's file of a checkpoint, written from its frozen stores. */
#include "manifest.h"
#include "store/frozen.h"
#include "store/helper.h"
#include "store/memory.h"
#include "stream.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <tillite/background.h>
#include <unistd.h>

/* It shares one mapping with the stores' shadow areas, which follow it, so that the lcore makes one system call. */
struct ps_snapshot {
	struct ps_helper_task unmapping;
	size_t mapped_bytes;
	atomic_bool cancelled;
	size_t count;
	struct ps_frozen stores[];
};

struct writer {
	struct ps_snapshot *snapshot;
	struct ps_frozen **stores; /* By name. */
	struct ps_file file;
	uint64_t header_bytes;
	struct ps_tensor_cursor cursor;
	json_t *tables;
};

static void unmap(struct ps_helper_task *task)
{
	struct ps_snapshot *snapshot = (struct ps_snapshot *)task;

	ps_memory_unmap(snapshot, snapshot->mapped_bytes);
}

int ps_snapshot_cut(struct ps_store *const *stores, size_t count, struct ps_snapshot **snapshot)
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
		                "the system refuses the %zu MiB of address space that a checkpoint needs; raise "
		                "`ulimit -v`, or "
		                "allow overcommit",
		                (bytes >> 20) + 1);
	made->unmapping.run = unmap;
	made->mapped_bytes = bytes;

	char *shadow = (char *)made + own_bytes;

	for (size_t i = 0; i < count; i++) {
		for (struct ps_store *store = stores[i]; store; store = ps_store_counters(store)) {
			ps_store_freeze(store, shadow, &made->stores[made->count++]);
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

static json_t *describe_options(const struct ps_table_spec *spec)
{
	json_t *options = json_object();

	for (const struct ps_spec_field *field = ps_spec_fields; field->name; field++) {
		char text[PS_FIELD_TEXT_MAX], zero[PS_FIELD_TEXT_MAX];

		ps_spec_field_format(spec, field, text);
		ps_spec_field_format(&(struct ps_table_spec){0}, field, zero);
		if (field->is_optional && !strcmp(text, zero))
			continue;
		if (json_object_set_new(options, field->name, json_string(text))) {
			json_decref(options);
			return NULL;
		}
	}
	return options;
}

static int describe_table(struct writer *writer, const struct ps_frozen *frozen, const XXH3_state_t *hashes,
                          uint32_t count)
{
	json_t *checksums = json_array();
	char learning_rate[PS_FIELD_TEXT_MAX];
	int failed = 0;

	for (uint32_t i = 0; i < count; i++)
		failed |= json_array_append_new(checksums, ps_checksum_to_json(XXH3_64bits_digest(&hashes[i])));
	ps_format_real(frozen->learning_rate, learning_rate);
	failed |= json_array_append_new(writer->tables,
	                                json_pack("{s:s, s:o, s:[{s:I, s:I, s:I, s:s, s:o}]}", "name",
	                                          frozen->spec->name, "options", describe_options(frozen->spec),
	                                          "parts", "first", (json_int_t)frozen->first_item, "count",
	                                          (json_int_t)frozen->item_count, "steps", (json_int_t)frozen->steps,
	                                          "learning_rate", learning_rate, "checksums", checksums));
	return failed ? ps_fail_memory() : 0;
}

static int write_hashed(struct ps_stream *stream, XXH3_state_t *hash, const char *data, size_t bytes)
{
	int status = 0;

	for (size_t done = 0, step; !status && done < bytes; done += step) {
		step = til_min(bytes - done, TIL_BACKGROUND_STEP_BYTES);
		XXH3_64bits_update(hash, data + done, step);
		status = ps_stream_write(stream, data + done, step);
		til_background_yield();
	}
	return status;
}

static int write_table(struct writer *writer, struct ps_frozen *frozen)
{
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
	uint32_t count = ps_tensors_of(frozen->spec, frozen->item_count, tensors);
	XXH3_state_t hashes[PS_TENSORS_MAX] = {0};
	struct ps_stream streams[PS_TENSORS_MAX];
	struct ps_item_block block;
	int status = ps_item_block_init(&block, frozen->spec, frozen->item_count);

	for (uint32_t i = 0; i < count; i++) {
		XXH3_64bits_reset(&hashes[i]);
		ps_stream_open(&streams[i], &writer->file,
		               writer->header_bytes + ps_tensor_place(&writer->cursor, &tensors[i]), tensors[i].bytes);
	}
	while (!status && !writer->snapshot->cancelled && ps_frozen_read(frozen, &block)) {
		for (uint32_t i = 0; !status && i < count; i++) {
			const void *data = i < frozen->layout->column_count ? block.columns[i] : (char *)block.ids;
			size_t bytes = block.count * (tensors[i].bytes / frozen->item_count);

			status = write_hashed(&streams[i], &hashes[i], data, bytes);
		}
	}
	for (uint32_t i = 0; i < count; i++)
		status = ps_stream_close(&streams[i], status);
	ps_item_block_free(&block);
	if (!status && writer->snapshot->cancelled)
		status = til_fail(-ECANCELED, "the checkpoint was cancelled");
	return status ? status : describe_table(writer, frozen, hashes, count);
}

/* The tensors keep their plain order, which a reader of format version 1 expects, if they are all aligned in it. */
static struct ps_tensor_cursor choose_order(const struct writer *writer)
{
	uint64_t offset = 0, wide_bytes = 0, narrow_bytes = 0;
	bool aligned = true;

	for (size_t i = 0; i < writer->snapshot->count; i++) {
		struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
		uint32_t count = ps_tensors_of(writer->stores[i]->spec, writer->stores[i]->item_count, tensors);

		for (const struct til_ps_saved_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
			aligned &= offset % ps_type_size(tensor->type) == 0;
			offset += tensor->bytes;
			wide_bytes += ps_type_size(tensor->type) == sizeof(uint64_t) ? tensor->bytes : 0;
			narrow_bytes += ps_type_size(tensor->type) == sizeof(uint16_t) ? tensor->bytes : 0;
		}
	}
	if (aligned)
		return (struct ps_tensor_cursor){0};
	return (struct ps_tensor_cursor){wide_bytes, narrow_bytes ? offset - narrow_bytes : 0};
}

static int make_header(const struct writer *writer, char **text, size_t *bytes, uint64_t *data_bytes)
{
	struct ps_safetensors header;

	ps_safetensors_begin(&header, writer->cursor.wide_bytes);
	header.cursor.narrow_offset = writer->cursor.narrow_offset;
	for (size_t i = 0; i < writer->snapshot->count; i++) {
		const struct ps_frozen *frozen = writer->stores[i];
		struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
		uint32_t count = ps_tensors_of(frozen->spec, frozen->item_count, tensors);

		for (uint32_t tensor = 0; tensor < count; tensor++)
			ps_safetensors_add(&header, frozen->spec->name, &tensors[tensor], false);
	}
	*data_bytes = header.data_bytes;
	return ps_safetensors_end(&header, text, bytes);
}

static int set_unless_zero(json_t *object, const char *key, uint64_t value)
{
	return value ? json_object_set_new(object, key, json_integer((json_int_t)value)) : 0;
}

static int make_receipt(const struct writer *writer, uint32_t shard, const char *header, size_t header_bytes,
                        char **receipt)
{
	json_t *json =
	        json_pack("{s:I, s:{s:I, s:I, s:o}, s:O}", "shard", (json_int_t)shard, "file", "bytes",
	                  (json_int_t)writer->file.bytes, "header_bytes", (json_int_t)header_bytes, "header_checksum",
	                  ps_checksum_to_json(XXH3_64bits(header, header_bytes)), "tables", writer->tables);
	json_t *file = json_object_get(json, "file");
	bool failed = set_unless_zero(file, "wide_bytes", writer->cursor.wide_bytes) ||
	              set_unless_zero(file, "narrow_offset", writer->cursor.narrow_offset);

	*receipt = failed ? NULL : json_dumps(json, JSON_COMPACT);
	json_decref(json);
	return *receipt ? 0 : ps_fail_memory();
}

static int write_file(struct writer *writer, const char *path, uint32_t shard, char **receipt)
{
	size_t header_bytes;
	uint64_t data_bytes;
	char *header;
	int status = make_header(writer, &header, &header_bytes, &data_bytes);

	if (status)
		return status;
	status = ps_file_create(&writer->file, path, header_bytes + data_bytes);
	if (status == -ENOENT)
		til_fail(status, "%s; every server must see the same checkpoint-dir, on a shared file system",
		         til_last_error());
	if (!status) {
		status = ps_file_write(&writer->file, 0, header, header_bytes);
		writer->header_bytes = header_bytes;
		for (size_t i = 0; !status && i < writer->snapshot->count; i++)
			status = write_table(writer, writer->stores[i]);
		status = ps_file_finish(&writer->file, status);
	}
	if (!status)
		status = make_receipt(writer, shard, header, header_bytes, receipt);
	free(header);
	return status;
}

static int by_name(const void *left, const void *right)
{
	return strcmp((*(struct ps_frozen *const *)left)->spec->name, (*(struct ps_frozen *const *)right)->spec->name);
}

int ps_snapshot_write(struct ps_snapshot *snapshot, const char *dir, uint64_t number, uint32_t shard, char **receipt)
{
	struct writer writer = {
	        .snapshot = snapshot,
	        .stores = calloc(snapshot->count + 1, sizeof(struct ps_frozen *)),
	        .tables = json_array(),
	};
	char folder[PATH_MAX], path[PATH_MAX];
	int status = writer.stores ? ps_folder_path(folder, dir, number, PS_FOLDER_PARTIAL) : ps_fail_memory();

	ps_helper_start();
	if (!status && !(status = ps_shard_path(path, folder, shard))) {
		for (size_t i = 0; i < snapshot->count; i++)
			writer.stores[i] = &snapshot->stores[i];
		qsort(writer.stores, snapshot->count, sizeof(struct ps_frozen *), by_name);
		writer.cursor = choose_order(&writer);
		status = write_file(&writer, path, shard, receipt);
	}
	for (size_t i = 0; i < snapshot->count; i++)
		ps_frozen_abandon(&snapshot->stores[i]);
	json_decref(writer.tables);
	free(writer.stores);
	return status;
}
