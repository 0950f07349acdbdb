#include "shard_file.h"

#include "stream.h"

#include <errno.h>
#include <string.h>
#include <tillite/background.h>

struct writer {
	const struct ps_part_source *sources; /* By name. */
	size_t count;
	const atomic_bool *cancelled;
	struct ps_file file;
	uint64_t header_bytes;
	struct ps_tensor_cursor cursor;
	json_t *tables;
};

static int describe_table(struct writer *writer, const struct ps_part_source *source, const XXH3_state_t *hashes,
                          uint32_t count)
{
	const struct ps_part *part = &source->part;
	json_t *checksums = json_array();
	char learning_rate[PS_FIELD_TEXT_MAX];
	int failed = 0;

	for (uint32_t i = 0; i < count; i++)
		failed |= json_array_append_new(checksums, ps_checksum_to_json(XXH3_64bits_digest(&hashes[i])));
	ps_format_real(part->learning_rate, learning_rate);

	json_t *entry = json_pack("{s:I, s:I, s:I, s:s, s:o}", "first", (json_int_t)part->first_item, "count",
	                          (json_int_t)part->item_count, "steps", (json_int_t)part->steps, "learning_rate",
	                          learning_rate, "checksums", checksums);

	if (part->is_delta)
		failed |= json_object_set_new(entry, "deleted", json_integer((json_int_t)part->deleted_count)) |
		          json_object_set_new(entry, "rows", json_integer((json_int_t)part->live_rows));
	failed |= json_array_append_new(writer->tables,
	                                json_pack("{s:s, s:o, s:[o]}", "name", source->spec->name, "options",
	                                          ps_options_to_json(source->spec), "parts", entry));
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

static int write_items(struct writer *writer, const struct ps_part_source *source, struct ps_item_block *block,
                       struct ps_stream *streams, XXH3_state_t *hashes)
{
	struct ps_layout layout = ps_layout_of(source->spec);
	uint32_t ids = layout.column_count;
	int status;

	while ((status = source->read(source->context, block)) > 0) {
		status = writer->cancelled && *writer->cancelled ? til_fail(-ECANCELED, "the checkpoint was cancelled")
		                                                 : 0;
		for (uint32_t i = 0; !status && i < ids; i++)
			status = write_hashed(&streams[i], &hashes[i], block->columns[i],
			                      block->count * layout.columns[i].bytes);
		if (!status && ps_spec_is_sparse(source->spec))
			status = write_hashed(&streams[ids], &hashes[ids], (char *)block->ids,
			                      block->count * sizeof(uint64_t));
		if (status)
			return status;
	}
	for (uint64_t done = 0, count; !status && done < source->part.deleted_count; done += count) {
		count = til_min(source->part.deleted_count - done, block->capacity);
		source->read_deleted(source->context, done, count, block->ids);
		status =
		        write_hashed(&streams[ids + 1], &hashes[ids + 1], (char *)block->ids, count * sizeof(uint64_t));
	}
	return status;
}

static int write_table(struct writer *writer, const struct ps_part_source *source)
{
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
	uint32_t count = ps_part_tensors(source->spec, &source->part, tensors);
	XXH3_state_t hashes[PS_TENSORS_MAX] = {0};
	struct ps_stream streams[PS_TENSORS_MAX];
	struct ps_item_block block;
	int status =
	        ps_item_block_init(&block, source->spec, til_max(source->part.item_count, source->part.deleted_count));

	for (uint32_t i = 0; i < count; i++) {
		XXH3_64bits_reset(&hashes[i]);
		ps_stream_open(&streams[i], &writer->file,
		               writer->header_bytes + ps_tensor_place(&writer->cursor, &tensors[i]), tensors[i].bytes);
	}
	if (!status)
		status = write_items(writer, source, &block, streams, hashes);
	for (uint32_t i = 0; i < count; i++)
		status = ps_stream_close(&streams[i], status);
	ps_item_block_free(&block);
	if (!status && writer->cancelled && *writer->cancelled)
		status = til_fail(-ECANCELED, "the checkpoint was cancelled");
	return status ? status : describe_table(writer, source, hashes, count);
}

/* The tensors keep their plain order, which a reader of format version 1 expects, if they are all aligned in it. */
static struct ps_tensor_cursor choose_order(const struct writer *writer)
{
	uint64_t offset = 0, wide_bytes = 0, narrow_bytes = 0;
	bool aligned = true;

	for (size_t i = 0; i < writer->count; i++) {
		struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
		uint32_t count = ps_part_tensors(writer->sources[i].spec, &writer->sources[i].part, tensors);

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
	for (size_t i = 0; i < writer->count; i++) {
		const struct ps_part_source *source = &writer->sources[i];
		struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
		uint32_t count = ps_part_tensors(source->spec, &source->part, tensors);

		for (uint32_t tensor = 0; tensor < count; tensor++)
			ps_safetensors_add(&header, source->spec->name, &tensors[tensor], false);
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
		for (size_t i = 0; !status && i < writer->count; i++)
			status = write_table(writer, &writer->sources[i]);
		status = ps_file_finish(&writer->file, status);
	}
	if (!status)
		status = make_receipt(writer, shard, header, header_bytes, receipt);
	free(header);
	return status;
}

static int by_name(const void *left, const void *right)
{
	return strcmp(((const struct ps_part_source *)left)->spec->name,
	              ((const struct ps_part_source *)right)->spec->name);
}

int ps_shard_file_write(struct ps_part_source *sources, size_t count, const char *dir, uint64_t number, uint32_t shard,
                        const atomic_bool *cancelled, char **receipt)
{
	struct writer writer = {.sources = sources, .count = count, .cancelled = cancelled};
	char folder[PATH_MAX], path[PATH_MAX];
	int status = ps_folder_path(folder, dir, number, PS_FOLDER_PARTIAL);

	if (status || (status = ps_shard_path(path, folder, shard)))
		return status;
	qsort(sources, count, sizeof(*sources), by_name);
	for (size_t i = 1; i < count; i++)
		if (!by_name(&sources[i - 1], &sources[i]))
			return til_fail(-EEXIST, "two tables would be called \"%s\"; rename one",
			                sources[i].spec->name);
	writer.tables = json_array();
	writer.cursor = choose_order(&writer);
	status = write_file(&writer, path, shard, receipt);
	json_decref(writer.tables);
	return status;
}
