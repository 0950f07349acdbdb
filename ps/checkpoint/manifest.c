#include "manifest.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <tillite/ps_checkpoint.h>
#include <unistd.h>

#define SEAL_PREFIX "{\n \"checksum\": \""
#define SEAL_BYTES (sizeof(SEAL_PREFIX) - 1 + PS_CHECKSUM_DIGITS)
/* Small enough that sums and products of sizes cannot overflow. */
#define BYTES_MAX (UINT64_C(1) << 60)

json_t *ps_checksum_to_json(uint64_t checksum)
{
	return json_sprintf("%016" PRIx64, checksum);
}

json_t *ps_options_to_json(const struct ps_table_spec *spec)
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

uint32_t ps_part_tensors(const struct ps_table_spec *spec, const struct ps_part *part,
                         struct til_ps_saved_tensor *tensors)
{
	uint32_t count = ps_tensors_of(spec, part->item_count, tensors);

	if (part->is_delta)
		tensors[count++] = (struct til_ps_saved_tensor){
		        "deleted_ids", TIL_PS_INT64, 1, {part->deleted_count}, part->deleted_count * sizeof(uint64_t)};
	return count;
}

static bool compute_seal(const char *text, size_t bytes, char digits[PS_CHECKSUM_DIGITS + 1])
{
	if (bytes < SEAL_BYTES || memcmp(text, SEAL_PREFIX, strlen(SEAL_PREFIX)) != 0)
		return false;
	snprintf(digits, PS_CHECKSUM_DIGITS + 1, "%016" PRIx64,
	         (uint64_t)XXH3_64bits(text + SEAL_BYTES, bytes - SEAL_BYTES));
	return true;
}

bool ps_manifest_seal(char *text, size_t bytes)
{
	char digits[PS_CHECKSUM_DIGITS + 1];

	return compute_seal(text, bytes, digits) && memcpy(text + strlen(SEAL_PREFIX), digits, PS_CHECKSUM_DIGITS);
}

static bool is_sealed(const char *text, size_t bytes)
{
	char digits[PS_CHECKSUM_DIGITS + 1];

	return compute_seal(text, bytes, digits) && !memcmp(text + strlen(SEAL_PREFIX), digits, PS_CHECKSUM_DIGITS);
}

static bool get_count(const json_t *object, const char *key, uint64_t most, uint64_t *count)
{
	const json_t *member = json_object_get(object, key);

	*count = (uint64_t)json_integer_value(member);
	return json_is_integer(member) && *count <= most;
}

static bool is_hex(const json_t *string)
{
	return json_is_string(string) &&
	       strspn(json_string_value(string), "0123456789abcdef") == json_string_length(string);
}

static bool get_checksum(const json_t *string, uint64_t *checksum)
{
	if (!is_hex(string) || json_string_length(string) != PS_CHECKSUM_DIGITS)
		return false;
	*checksum = strtoull(json_string_value(string), NULL, 16);
	return true;
}

static int parse_position(const json_t *string, struct ps_position *position)
{
	const char *digits = json_string_value(string);
	size_t bytes = json_string_length(string) / 2;

	if (!is_hex(string) || json_string_length(string) % 2 || bytes > TIL_PS_POSITION_MAX)
		return til_fail(-EBADMSG, "a worker's position is malformed");
	if (!bytes)
		return 0;
	*position = (struct ps_position){.data = malloc(bytes), .bytes = bytes};
	if (!position->data)
		return ps_fail_memory();
	for (size_t i = 0; i < bytes; i++)
		((uint8_t *)position->data)[i] =
		        (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
	return 0;
}

static int parse_state(const json_t *json, struct ps_saved_state *states, uint32_t rank)
{
	struct ps_saved_state *state = &states[rank];
	uint64_t file;

	if (json_is_null(json))
		return 0;
	if (!get_count(json, "file", rank, &file) || !get_count(json, "bytes", TIL_PS_STATE_MAX, &state->bytes) ||
	    !get_checksum(json_object_get(json, "checksum"), &state->checksum) || !state->bytes ||
	    states[file].bytes != state->bytes || states[file].checksum != state->checksum ||
	    (file < rank && states[file].file != file))
		return til_fail(-EBADMSG, "the entry of worker %" PRIu32 "'s state is malformed", rank);
	state->file = (uint32_t)file;
	return 0;
}

static int parse_shard(const json_t *json, struct ps_saved_shard *shard)
{
	if (!get_count(json, "bytes", BYTES_MAX, &shard->bytes) ||
	    !get_count(json, "header_bytes", shard->bytes, &shard->header_bytes) ||
	    (json_object_get(json, "wide_bytes") &&
	     !get_count(json, "wide_bytes", shard->bytes, &shard->cursor.wide_bytes)) ||
	    (json_object_get(json, "narrow_offset") &&
	     !get_count(json, "narrow_offset", shard->bytes, &shard->cursor.narrow_offset)) ||
	    !get_checksum(json_object_get(json, "header_checksum"), &shard->header_checksum))
		return til_fail(-EBADMSG, "a shard's entry is malformed");
	shard->listed_bytes = shard->header_bytes;
	return 0;
}

int ps_options_parse(const json_t *options, struct ps_table_spec *spec)
{
	spec->options.size = sizeof(spec->options);
	for (const struct ps_spec_field *field = ps_spec_fields; field->name; field++) {
		const char *text = json_string_value(json_object_get(options, field->name));

		if (field->is_optional && !json_object_get(options, field->name))
			continue;
		if (!text || !ps_spec_field_parse(spec, field, text))
			return til_fail(-EBADMSG, "a table's option \"%s\" is malformed", field->name);
	}
	return ps_spec_check(spec) ? -EBADMSG : 0;
}

static int parse_spec(const json_t *json, struct ps_table_spec *spec)
{
	const json_t *name = json_object_get(json, "name");

	if (!json_is_string(name) || json_string_length(name) >= TIL_PS_NAME_MAX)
		return til_fail(-EBADMSG, "a table's name is malformed");
	memcpy(spec->name, json_string_value(name), json_string_length(name));
	return ps_options_parse(json_object_get(json, "options"), spec);
}

static bool parse_part(const json_t *json, const struct ps_saved_table *table, struct ps_saved_shard *shard,
                       struct ps_part *part)
{
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
	const json_t *checksums = json_object_get(json, "checksums");
	const char *learning_rate = json_string_value(json_object_get(json, "learning_rate"));
	uint64_t item_bytes =
	        ps_layout_of(&table->spec).item_bytes + (ps_spec_is_sparse(&table->spec) ? sizeof(uint64_t) : 0);

	if (!get_count(json, "first", PS_LENGTH_MAX, &part->first_item) ||
	    !get_count(json, "count", (shard->bytes - shard->listed_bytes) / item_bytes, &part->item_count) ||
	    !get_count(json, "steps", INT64_MAX, &part->steps) || !learning_rate ||
	    !ps_parse_real(learning_rate, &part->learning_rate) ||
	    ps_spec_check_learning_rate(&table->spec, part->learning_rate))
		return false;
	shard->listed_bytes += part->item_count * item_bytes;
	part->is_delta = json_object_get(json, "deleted");
	if (part->is_delta &&
	    (!ps_spec_is_sparse(&table->spec) || !get_count(json, "rows", UINT32_MAX, &part->live_rows) ||
	     !get_count(json, "deleted", (shard->bytes - shard->listed_bytes) / sizeof(uint64_t),
	                &part->deleted_count)))
		return false;
	shard->listed_bytes += part->deleted_count * sizeof(uint64_t);
	for (uint32_t i = 0, count = ps_part_tensors(&table->spec, part, tensors); i < count; i++) {
		if (!get_checksum(json_array_get(checksums, i), &part->checksums[i]))
			return false;
		part->offsets[i] = shard->header_bytes + ps_tensor_place(&shard->cursor, &tensors[i]);
	}
	return true;
}

/* Empty parts come last, as their first item means nothing. */
static int by_first_item(const void *left, const void *right)
{
	const struct ps_part *one = left, *other = right;

	if (!one->item_count != !other->item_count)
		return one->item_count ? -1 : 1;
	return (one->first_item > other->first_item) - (one->first_item < other->first_item);
}

/* A dense table's parts are flat unless its state is row-wise; the whole has the shape that it was opened with. */
static void shape_as_rows(struct ps_saved_table *table)
{
	for (uint32_t i = 0; i < table->view.tensor_count; i++) {
		table->tensors[i].dimension_count = 2;
		table->tensors[i].shape[0] /= table->spec.options.row_length;
		table->tensors[i].shape[1] = table->spec.options.row_length;
	}
}

static int join_parts(struct ps_saved_table *table)
{
	const struct til_ps_table_options *options = &table->spec.options;
	const struct ps_part *leader = table->parts;
	uint64_t items = 0;

	if (options->length)
		qsort(table->parts, table->part_count, sizeof(*table->parts), by_first_item);
	for (const struct ps_part *part = table->parts; part < table->parts + table->part_count; part++) {
		if (options->length && part->item_count && part->first_item != items)
			return til_fail(-EBADMSG, "the parts of table \"%s\" do not fit together", table->spec.name);
		if (part->is_delta != table->parts->is_delta)
			return til_fail(-EBADMSG, "only some shards could keep the changes to table \"%s\"",
			                table->spec.name);
		items += part->is_delta ? part->live_rows : part->item_count;
		table->stored_rows += part->item_count;
		leader = part->steps > leader->steps ? part : leader;
	}
	if (options->length && items != options->length / ps_layout_of(&table->spec).item_length)
		return til_fail(-EBADMSG, "the parts of table \"%s\" do not cover it", table->spec.name);
	ps_tensors_of(&table->spec, items, table->tensors);
	if (options->length && options->row_length && options->optimizer.rule != TIL_PS_ROWWISE_ADAGRAD)
		shape_as_rows(table);
	table->is_delta = leader->is_delta;
	table->view.steps = leader->steps;
	table->view.learning_rate = leader->learning_rate;
	return 0;
}

static int parse_table(const json_t *json, struct til_ps_saved *saved, struct ps_saved_table *table)
{
	const json_t *parts = json_object_get(json, "parts");
	int status = parse_spec(json, &table->spec);

	if (status)
		return status;
	if (table > saved->tables && strcmp(table[-1].spec.name, table->spec.name) >= 0)
		return til_fail(-EBADMSG, "table \"%s\" is out of order", table->spec.name);
	if (json_array_size(parts) != saved->info.shard_count)
		return til_fail(-EBADMSG, "table \"%s\" does not have a part for each shard", table->spec.name);
	table->named_options = table->spec.options;
	table->named_options.name = table->spec.name;
	table->view.options = &table->named_options;
	table->view.tensor_count = ps_tensors_of(&table->spec, 0, table->tensors);
	table->part_count = saved->info.shard_count;
	table->parts = calloc(table->part_count, sizeof(*table->parts));
	if (!table->parts)
		return ps_fail_memory();
	for (uint32_t i = 0; i < table->part_count; i++) {
		table->parts[i].shard = i;
		if (!parse_part(json_array_get(parts, i), table, &saved->shards[i], &table->parts[i]))
			return til_fail(-EBADMSG, "part %" PRIu32 " of table \"%s\" is malformed", i, table->spec.name);
	}
	return join_parts(table);
}

static int parse_shards(const json_t *shards, struct til_ps_saved *saved)
{
	for (uint32_t i = 0; i < saved->info.shard_count; i++) {
		if (parse_shard(json_array_get(shards, i), &saved->shards[i]))
			return -EBADMSG;
		saved->info.bytes += saved->shards[i].bytes;
		if (saved->info.bytes > BYTES_MAX)
			return til_fail(-EBADMSG, "its shards are impossibly large");
	}
	return 0;
}

static bool is_filled(const struct ps_saved_shard *shard)
{
	const struct ps_tensor_cursor *cursor = &shard->cursor;

	return shard->listed_bytes == shard->bytes && cursor->wide_used == cursor->wide_bytes &&
	       (!cursor->narrow_offset || cursor->narrow_offset == cursor->wide_used + cursor->rest_used);
}

static int parse_parent(const json_t *json, struct til_ps_saved *saved)
{
	if (json &&
	    (!get_count(json, "number", saved->info.number ? saved->info.number - 1 : 0, &saved->parent_number) ||
	     !saved->parent_number || !get_checksum(json_object_get(json, "checksum"), &saved->parent_checksum)))
		return til_fail(-EBADMSG, "its parent is malformed");
	for (uint32_t i = 0; !json && i < saved->info.table_count; i++)
		if (saved->tables[i].is_delta)
			return til_fail(-EBADMSG, "it has changes to table \"%s\" but no parent",
			                saved->tables[i].spec.name);
	return 0;
}

static int parse_body(const json_t *root, struct til_ps_saved *saved)
{
	const json_t *positions = json_object_get(root, "positions"), *shards = json_object_get(root, "shards");
	const json_t *tables = json_object_get(root, "tables"), *states = json_object_get(root, "states");
	struct til_ps_saved_info *info = &saved->info;
	uint64_t time;

	if (!get_count(root, "number", INT64_MAX, &info->number) || !get_count(root, "step", INT64_MAX, &info->step) ||
	    !get_count(root, "time", INT64_MAX, &time) || !json_is_array(positions) || !json_is_array(tables) ||
	    !json_array_size(shards) || json_array_size(shards) > PS_VIRTUAL_SHARDS)
		return til_fail(-EBADMSG, "a member is missing or malformed");
	saved->positions = calloc(json_array_size(positions) + 1, sizeof(*saved->positions));
	saved->shards = calloc(json_array_size(shards), sizeof(*saved->shards));
	saved->tables = calloc(json_array_size(tables) + 1, sizeof(*saved->tables));
	saved->states = calloc(json_array_size(positions) + 1, sizeof(*saved->states));
	if (!saved->positions || !saved->states || !saved->shards || !saved->tables)
		return ps_fail_memory();
	info->time = (int64_t)time;
	info->worker_count = (uint32_t)json_array_size(positions);
	info->shard_count = (uint32_t)json_array_size(shards);
	info->table_count = (uint32_t)json_array_size(tables);

	int status = parse_shards(shards, saved);

	for (uint32_t i = 0; !status && i < info->worker_count; i++)
		status = parse_position(json_array_get(positions, i), &saved->positions[i]);
	for (uint32_t i = 0; !status && states && i < info->worker_count; i++) {
		status = parse_state(json_array_get(states, i), saved->states, i);
		info->bytes += saved->states[i].file == i ? saved->states[i].bytes : 0;
	}
	for (uint32_t i = 0; !status && i < info->table_count; i++)
		status = parse_table(json_array_get(tables, i), saved, &saved->tables[i]);
	for (uint32_t i = 0; !status && i < info->shard_count; i++)
		if (!is_filled(&saved->shards[i]))
			status = til_fail(-EBADMSG, "its tables do not fill shard %" PRIu32, i);
	return status ? status : parse_parent(json_object_get(root, "parent"), saved);
}

static int parse_text(const char *text, size_t bytes, struct til_ps_saved *saved)
{
	if (!is_sealed(text, bytes))
		return til_fail(-EBADMSG, "it does not match its checksum");
	saved->checksum = XXH3_64bits(text + SEAL_BYTES, bytes - SEAL_BYTES);

	json_t *root = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, NULL);
	const char *format = json_string_value(json_object_get(root, "format"));
	uint64_t version;
	int status;

	if (!format || strcmp(format, PS_MANIFEST_FORMAT) != 0 || !get_count(root, "version", INT64_MAX, &version) ||
	    !version)
		status = til_fail(-EBADMSG, "it is not a checkpoint's manifest");
	else if (version > PS_MANIFEST_VERSION)
		status = til_fail(-ENOTSUP,
		                  "%s has format version %" PRIu64 " and tillite %s reads up to %d; upgrade tillite",
		                  saved->folder, version, til_version(), PS_MANIFEST_VERSION);
	else
		status = parse_body(root, saved);
	json_decref(root);
	return status;
}

int ps_manifest_parse(const char *text, size_t bytes, const char *folder, struct til_ps_saved **saved)
{
	struct til_ps_saved *made = calloc(1, sizeof(*made));

	if (!made)
		return ps_fail_memory();
	snprintf(made->folder, sizeof(made->folder), "%s", folder);
	made->info.folder = made->folder;

	int status = parse_text(text, bytes, made);

	if (status == -EBADMSG)
		til_fail(status, "%s/" PS_MANIFEST_NAME " is damaged: %s", folder, til_last_error());
	if (status)
		til_ps_saved_close(made);
	else
		*saved = made;
	return status;
}

void til_ps_saved_close(struct til_ps_saved *saved)
{
	if (!saved)
		return;
	for (uint32_t i = 0; i < saved->info.worker_count; i++)
		free(saved->positions[i].data);
	for (uint32_t i = 0; i < saved->info.table_count; i++)
		free(saved->tables[i].parts);
	for (uint32_t i = 0; saved->shards && i < saved->info.shard_count; i++)
		if (saved->shards[i].is_held)
			close(saved->shards[i].held_fd);
	til_ps_saved_close(saved->parent);
	free(saved->positions);
	free(saved->states);
	free(saved->shards);
	free(saved->tables);
	free(saved);
}
