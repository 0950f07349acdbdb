/* Making a checkpoint whole: the shards' receipts become its manifest, and the folder gets its lasting name. */
#include "manifest.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

static json_t *position_to_json(const struct ps_position *position)
{
	char *digits = malloc(2 * position->bytes + 1);

	if (!digits)
		return NULL;
	for (size_t i = 0; i < position->bytes; i++)
		snprintf(digits + 2 * i, 3, "%02x", ((const uint8_t *)position->data)[i]);

	json_t *string = json_stringn(digits, 2 * position->bytes);

	free(digits);
	return string;
}

/* Every receipt lists the same tables in the same order, each with one part. */
static int merge_tables(json_t *tables, json_t *more, uint32_t shard)
{
	if (shard == 0)
		return json_array_extend(tables, more) ? ps_fail_memory() : 0;
	for (size_t i = 0; i < json_array_size(tables) || i < json_array_size(more); i++) {
		json_t *table = json_array_get(tables, i), *addition = json_array_get(more, i);

		if (!json_equal(json_object_get(table, "name"), json_object_get(addition, "name")) ||
		    !json_equal(json_object_get(table, "options"), json_object_get(addition, "options")))
			return til_fail(-EAGAIN,
			                "shards 0 and %" PRIu32
			                " saved different tables, as one was being made; try again",
			                shard);
		if (json_array_extend(json_object_get(table, "parts"), json_object_get(addition, "parts")))
			return til_fail(-EBADMSG, "the receipt of shard %" PRIu32 " is malformed", shard);
	}
	return 0;
}

static int add_receipt(json_t *manifest, const char *text, uint32_t shard)
{
	json_t *receipt = text ? json_loads(text, 0, NULL) : NULL, *file, *tables;
	json_int_t from;
	int status;

	if (!receipt || json_unpack(receipt, "{s:I, s:o, s:o}", "shard", &from, "file", &file, "tables", &tables) ||
	    from != shard || !json_is_array(tables))
		status = til_fail(-EBADMSG, "the receipt of shard %" PRIu32 " is malformed", shard);
	else if (json_array_append(json_object_get(manifest, "shards"), file))
		status = ps_fail_memory();
	else
		status = merge_tables(json_object_get(manifest, "tables"), tables, shard);
	json_decref(receipt);
	return status;
}

static bool has_delta(const json_t *manifest)
{
	const json_t *tables = json_object_get(manifest, "tables");

	for (size_t i = 0; i < json_array_size(tables); i++)
		if (json_object_get(json_array_get(json_object_get(json_array_get(tables, i), "parts"), 0), "deleted"))
			return true;
	return false;
}

/* The checksum tells the parent from another checkpoint that may later take its number. */
static int name_parent(json_t *manifest, const char *dir, uint64_t number)
{
	struct til_ps_saved *parent;
	int status = til_ps_saved_open(dir, number, &parent);

	if (status)
		return status;
	if (json_object_set_new(manifest, "parent",
	                        json_pack("{s:I, s:o}", "number", (json_int_t)number, "checksum",
	                                  ps_checksum_to_json(parent->checksum))))
		status = ps_fail_memory();
	til_ps_saved_close(parent);
	return status;
}

/* How many members each object has in format version 1, and the table flags of that version. Later ones only add. */
enum {
	V1_MANIFEST_MEMBERS = 9,
	V1_SHARD_MEMBERS = 3,
	V1_TABLE_MEMBERS = 3,
	V1_OPTIONS_MEMBERS = 24,
	V1_PART_MEMBERS = 5,
	V1_FLAGS = 0x1f,
};

static bool each_has_at_most(const json_t *objects, size_t members)
{
	for (size_t i = 0; i < json_array_size(objects); i++)
		if (json_object_size(json_array_get(objects, i)) > members)
			return false;
	return true;
}

/* A release that reads only version 1 would pass over a member that it does not know, and so lose what that holds. */
static bool fits_version_1(const json_t *manifest)
{
	const json_t *tables = json_object_get(manifest, "tables");

	for (size_t i = 0; i < json_array_size(tables); i++) {
		const json_t *table = json_array_get(tables, i), *options = json_object_get(table, "options");
		const char *flags = json_string_value(json_object_get(options, "flags"));

		if (json_object_size(options) > V1_OPTIONS_MEMBERS || (flags && strtoul(flags, NULL, 10) > V1_FLAGS) ||
		    !each_has_at_most(json_object_get(table, "parts"), V1_PART_MEMBERS))
			return false;
	}
	return json_object_size(manifest) <= V1_MANIFEST_MEMBERS && each_has_at_most(tables, V1_TABLE_MEMBERS) &&
	       each_has_at_most(json_object_get(manifest, "shards"), V1_SHARD_MEMBERS);
}

static int compose(const struct ps_checkpoint_summary *summary, char *const *receipts, uint32_t shard_count,
                   const char *dir, const char *folder, char **text)
{
	json_t *manifest =
	        json_pack("{s:o, s:s, s:i, s:I, s:I, s:I, s:[], s:[], s:[]}", "checksum", ps_checksum_to_json(0),
	                  "format", PS_MANIFEST_FORMAT, "version", 1, "number", (json_int_t)summary->number, "step",
	                  (json_int_t)summary->step, "time", (json_int_t)time(NULL), "positions", "shards", "tables");
	int status = manifest ? 0 : ps_fail_memory();

	for (uint32_t rank = 0; !status && rank < summary->worker_count; rank++)
		if (json_array_append_new(json_object_get(manifest, "positions"),
		                          position_to_json(&summary->positions[rank])))
			status = ps_fail_memory();
	for (uint32_t shard = 0; !status && shard < shard_count; shard++)
		status = add_receipt(manifest, receipts[shard], shard);
	if (!status && summary->parent && has_delta(manifest))
		status = name_parent(manifest, dir, summary->parent);
	if (!status)
		status = ps_states_write(summary, folder, manifest);
	if (!status && !fits_version_1(manifest))
		json_integer_set(json_object_get(manifest, "version"), 2);
	if (!status && !(*text = json_dumps(manifest, JSON_INDENT(1))))
		status = ps_fail_memory();
	json_decref(manifest);
	return status;
}

/* Nothing replaces the previous checkpoint unless it reads back, and this node sees every shard's file. */
static int check(const char *text, size_t bytes, const char *folder)
{
	struct til_ps_saved *saved;
	int status = ps_manifest_parse(text, bytes, folder, &saved);

	if (status)
		return status;
	status = ps_chain_open(saved);
	if (!status)
		status = ps_saved_verify_headers(saved);
	til_ps_saved_close(saved);
	if (status)
		return til_fail(status,
		                "%s; the scheduler and every server must share checkpoint-dir, with no other job",
		                til_last_error());
	return 0;
}

static int write_manifest(const char *text, size_t bytes, const char *folder)
{
	char path[PATH_MAX];
	struct ps_file file;
	int status = ps_path_format(path, "%s/" PS_MANIFEST_NAME, folder);

	if (status || (status = ps_file_create(&file, path, bytes)))
		return status;
	status = ps_file_finish(&file, ps_file_write(&file, 0, text, bytes));
	return status ? status : ps_sync_folder(folder);
}

int ps_checkpoint_commit(const char *dir, const struct ps_checkpoint_summary *summary, char *const *receipts,
                         uint32_t shard_count, unsigned keep)
{
	char folder[PATH_MAX], *text = NULL;
	int status = ps_folder_path(folder, dir, summary->number, PS_FOLDER_PARTIAL);

	if (status || (status = compose(summary, receipts, shard_count, dir, folder, &text)))
		return status;

	size_t bytes = strlen(text) + 1;

	text[bytes - 1] = '\n';
	ps_manifest_seal(text, bytes);
	status = check(text, bytes, folder);
	if (!status)
		status = write_manifest(text, bytes, folder);
	free(text);
	return status ? status : ps_folder_publish(dir, summary->number, keep);
}
