#include "input.h"

#include "protocol/id_index.h"
#include "store/initial.h"
#include "store/reduce.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum {
	PIECE = 2048, /* Elements that are converted at a time. */
	/* Repeated ids are sought in passes, each over those of some hashes. More passes take time and save memory. */
	IDS_PER_PASS = 1 << 22,
	MOST_PASSES = 32,
};

static int refuse_format(const struct ps_input *input, const char *why)
{
	return til_fail(-EBADMSG, "%s is not a safetensors file: %s", input->file.path, why);
}

static int parse_header(struct ps_input *input, uint64_t bytes)
{
	char *text = malloc(bytes + 1);
	int status = text ? ps_file_read(&input->file, sizeof(bytes), text, bytes) : ps_fail_memory();
	json_error_t error;

	if (!status && !(input->header = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error)))
		status = til_fail(-EBADMSG, "%s is damaged: its header is not valid JSON: %s", input->file.path,
		                  error.text);
	else if (!status && !json_is_object(input->header))
		status = refuse_format(input, "its header lists no tensors");
	free(text);
	return status;
}

static int check_extent(const struct ps_input *input)
{
	uint64_t data_bytes = input->file.bytes - input->data_offset;
	const char *name;
	json_t *entry;

	json_object_foreach (input->header, name, entry) {
		json_int_t begin, end;

		if (!strcmp(name, "__metadata__"))
			continue;
		if (json_unpack(entry, "{s:[II!]}", "data_offsets", &begin, &end) || begin < 0 || end < begin)
			return til_fail(-EBADMSG, "%s is damaged: the entry of \"%s\" is malformed", input->file.path,
			                name);
		if ((uint64_t)end > data_bytes)
			return til_fail(-EBADMSG, "%s is cut short: it ends before \"%s\" does; copy it again",
			                input->file.path, name);
	}
	return 0;
}

int ps_input_open(struct ps_input *input, const char *path)
{
	uint64_t bytes;

	*input = (struct ps_input){.file.fd = -1};
	if (access(path, F_OK))
		return ps_fail_errno("open", path);

	int status = ps_file_open(&input->file, path);

	if (status)
		return til_fail(status, "%s; name a safetensors file, such as `tillite checkpoint export` writes",
		                til_last_error());
	if (input->file.bytes < sizeof(bytes))
		return refuse_format(input, "it is too short");
	if ((status = ps_file_read(&input->file, 0, &bytes, sizeof(bytes))))
		return status;
	if (!memcmp(&bytes, "PK\3\4", 4))
		return refuse_format(
		        input, "it is a zip archive, as torch.save() writes; save it with safetensors' save_file()");
	if (bytes > PS_HEADER_MAX_BYTES || bytes > input->file.bytes - sizeof(bytes))
		return refuse_format(input, "it does not start with the size of a header that it holds");
	input->data_offset = sizeof(bytes) + bytes;
	status = parse_header(input, bytes);
	return status ? status : check_extent(input);
}

void ps_input_close(struct ps_input *input)
{
	ps_file_close(&input->file);
	json_decref(input->header);
}

static void *find_entry(const struct ps_input *input, const char *name, const char *separator, const char *part)
{
	char key[PATH_MAX];

	if (snprintf(key, sizeof(key), "%s%s%s", name, separator, part) >= PATH_MAX || !strcmp(key, "__metadata__"))
		return NULL;
	return json_object_iter_at(input->header, key);
}

bool ps_input_has(const struct ps_input *input, const char *name, const char *part)
{
	return find_entry(input, name, "/", part);
}

/* @place is an iterator of the header. If it is NULL, the tensor gets no name. */
static int parse_tensor(const struct ps_input *input, void *place, struct ps_input_tensor *tensor)
{
	const json_t *entry = json_object_iter_value(place), *shape = json_object_get(entry, "shape");
	const json_t *offsets = json_object_get(entry, "data_offsets");
	const char *dtype = json_string_value(json_object_get(entry, "dtype")), *name = json_object_iter_key(place);
	uint64_t begin = (uint64_t)json_integer_value(json_array_get(offsets, 0)), bytes;
	bool is_malformed = !dtype || !json_is_array(shape);

	*tensor = (struct ps_input_tensor){name, .dimension_count = json_array_size(shape), .elements = 1,
	                                   .rows = (uint64_t)json_integer_value(json_array_get(shape, 0)),
	                                   .offset = input->data_offset + begin};
	if (!place)
		return 0;
	if (dtype && !ps_dtype_parse(dtype, &tensor->type))
		return til_fail(-EINVAL, "%s: \"%s\" has the type %s; convert it to F32, F64, F16, BF16, I32 or I64",
		                input->file.path, name, dtype);
	for (size_t i = 0; i < tensor->dimension_count; i++) {
		const json_t *size = json_array_get(shape, i);

		is_malformed |= !json_is_integer(size) || json_integer_value(size) < 0 ||
		                __builtin_mul_overflow(tensor->elements, json_integer_value(size), &tensor->elements);
	}
	if (is_malformed || __builtin_mul_overflow(tensor->elements, ps_type_size(tensor->type), &bytes) ||
	    bytes != (uint64_t)json_integer_value(json_array_get(offsets, 1)) - begin)
		return til_fail(-EBADMSG, "%s is damaged: the type and shape of \"%s\" do not fit its size",
		                input->file.path, name);
	return 0;
}

static int refuse_name(const struct ps_input *input, const char *name)
{
	char names[200] = "";
	size_t length = 0;
	const char *each;
	json_t *entry;

	json_object_foreach (input->header, each, entry)
		if (length < sizeof(names) && strcmp(each, "__metadata__") != 0)
			length += (size_t)snprintf(names + length, sizeof(names) - length, "%s\"%s\"",
			                           length ? ", " : "", each);
	return til_fail(-ENOENT, "%s has no tensor called \"%s\", with or without /values or .weight; it has %s%s",
	                input->file.path, name, length ? names : "none", length >= sizeof(names) ? "..." : "");
}

int ps_input_find_values(const struct ps_input *input, const char *name, struct ps_input_tensor *values)
{
	void *place = find_entry(input, name, "/", "values");

	place = place ? place : find_entry(input, name, "", "");
	place = place ? place : find_entry(input, name, ".", "weight");
	*values = (struct ps_input_tensor){0};
	return place ? parse_tensor(input, place, values) : refuse_name(input, name);
}

json_t *ps_input_description(const struct ps_input *input, const char *name)
{
	char key[PATH_MAX];

	snprintf(key, sizeof(key), PS_EXPORT_KEY "%s", name);
	const char *text = json_string_value(json_object_get(json_object_get(input->header, "__metadata__"), key));

	return text ? json_loads(text, 0, NULL) : NULL;
}

static bool is_integer(enum til_ps_type type)
{
	return type == TIL_PS_INT32 || type == TIL_PS_INT64;
}

static void convert(void *to, enum til_ps_type to_type, const void *from, enum til_ps_type type, size_t count)
{
	union {
		float float32[PIECE];
		double float64[PIECE];
		int32_t int32[PIECE];
	} wide;
	float narrowed[PIECE];

	ps_widen(&wide, from, count, type);
	for (size_t i = 0; i < count; i++) {
		if (to_type == TIL_PS_INT64)
			memcpy((int64_t *)to + i, &(int64_t){wide.int32[i]}, sizeof(int64_t));
		else if (to_type == TIL_PS_FLOAT64)
			memcpy((double *)to + i, &(double){wide.float32[i]}, sizeof(double));
		else
			narrowed[i] = type == TIL_PS_FLOAT64 ? (float)wide.float64[i] : wide.float32[i];
	}
	if (ps_type_size(to_type) < sizeof(double))
		ps_narrow(to, narrowed, count, to_type);
}

static int read_elements(const struct ps_input *input, const struct ps_input_tensor *tensor, uint64_t first,
                         size_t count, enum til_ps_type type, char *to)
{
	size_t size = ps_type_size(tensor->type);
	double piece[PIECE];
	int status = 0;

	if (type == tensor->type)
		return ps_file_read(&input->file, tensor->offset + first * size, to, count * size);
	for (size_t done = 0; !status && done < count; done += PIECE) {
		size_t length = til_min(count - done, PIECE);

		status = ps_file_read(&input->file, tensor->offset + (first + done) * size, piece, length * size);
		if (!status)
			convert(to + done * ps_type_size(type), type, piece, tensor->type, length);
	}
	return status;
}

static int check_distinct(const struct ps_input *input, const struct ps_input_tensor *ids)
{
	uint32_t passes = (uint32_t)til_min(ids->elements / IDS_PER_PASS + 1, MOST_PASSES);
	struct ps_id_index seen = {0};
	uint64_t piece[PIECE];
	int status = 0;

	for (uint32_t pass = 0; pass < passes; pass++, ps_id_index_clear(&seen)) {
		for (uint64_t done = 0; !status && done < ids->elements; done += PIECE) {
			size_t count = til_min(ids->elements - done, PIECE);

			if (!(status = read_elements(input, ids, done, count, TIL_PS_INT64, (char *)piece)))
				status = ps_id_index_reserve(&seen, count);
			for (size_t i = 0; !status && i < count; i++) {
				uint32_t known = seen.count;

				if (ps_shard_of_id(piece[i], passes) == pass &&
				    ps_id_index_add(&seen, piece[i]) < known)
					status = til_fail(-EINVAL,
					                  "%s: \"%s\" has the id %" PRIu64
					                  " twice; keep one row for each id",
					                  input->file.path, ids->name, piece[i]);
			}
		}
	}
	ps_id_index_free(&seen);
	return status;
}

static int check_type(const struct ps_input_table *table, const struct ps_input_tensor *tensor, enum til_ps_type type)
{
	if (tensor->type == type || (!is_integer(tensor->type) && !is_integer(type)) ||
	    (tensor->type == TIL_PS_INT32 && type == TIL_PS_INT64))
		return 0;
	return til_fail(-EINVAL, "%s: \"%s\" is %s, and table \"%s\" needs %s there; convert it",
	                table->input->file.path, tensor->name, til_ps_type_name(tensor->type), table->spec->name,
	                til_ps_type_name(type));
}

static int select_values(struct ps_input_table *table, const char *name)
{
	const struct til_ps_table_options *options = &table->spec->options;
	struct ps_input_tensor *values = &table->columns[0], *ids = &table->ids;
	const char *path = table->input->file.path;
	int status = ps_input_find_values(table->input, name, values);
	void *ids_place = find_entry(table->input, name, "/", "ids");

	if (status || (status = check_type(table, values, table->layout.columns[0].type)))
		return status;
	/* Values that were named in full, as NAME/values, must not lose their ids. */
	const char *slash = strrchr(values->name, '/');

	if (!ids_place && slash && !strcmp(slash, "/values")) {
		char stem[PATH_MAX];

		snprintf(stem, sizeof(stem), "%.*s", (int)(slash - values->name), values->name);
		if (ps_input_has(table->input, stem, "ids"))
			return til_fail(-EINVAL, "%s: \"%s\" is part of a table; name \"%s\"", path, values->name,
			                stem);
	}
	if ((status = parse_tensor(table->input, ids_place, ids)))
		return status;
	table->item_count = values->elements / table->layout.item_length;
	if (options->length && (ids->name || values->elements != options->length))
		return til_fail(-EINVAL,
		                "%s: \"%s\" has %" PRIu64 " elements%s, and table \"%s\" is dense with %" PRIu64, path,
		                values->name, values->elements, ids->name ? " with ids" : "", table->spec->name,
		                options->length);
	if (!options->length && (values->dimension_count != 2 || values->rows != table->item_count ||
	                         values->elements % options->row_length))
		return til_fail(-EINVAL,
		                "%s: \"%s\" must have two dimensions, with rows of %" PRIu32
		                " as table \"%s\" has; it has %zu, with rows of %" PRIu64,
		                path, values->name, options->row_length, table->spec->name, values->dimension_count,
		                values->rows ? values->elements / values->rows : 0);
	if (!ids->name)
		return 0;
	if (ids->elements != table->item_count)
		return til_fail(-EINVAL, "%s: \"%s\" has %" PRIu64 " ids for %" PRIu64 " rows", path, ids->name,
		                ids->elements, table->item_count);
	status = check_type(table, ids, TIL_PS_INT64);
	return status ? status : check_distinct(table->input, ids);
}

bool ps_input_has_state(const struct ps_input *input, const char *name)
{
	static const char *const states[] = {"momentum_buffer", "sum", "exp_avg", "exp_avg_sq", "z", "n"};

	for (size_t i = 0; i < sizeof(states) / sizeof(*states); i++)
		if (ps_input_has(input, name, states[i]))
			return true;
	return false;
}

static int select_state(struct ps_input_table *table, const char *name)
{
	uint32_t count = table->layout.column_count - !!table->spec->options.expire_after;
	const char *rate = NULL;
	json_int_t steps = 0;

	for (uint32_t i = 1; i < count; i++) {
		const struct ps_column *column = &table->layout.columns[i];
		struct ps_input_tensor *tensor = &table->columns[i];
		int status = parse_tensor(table->input, find_entry(table->input, name, "/", column->name), tensor);

		if (!status && (!tensor->name || tensor->elements != table->item_count * column->length))
			return til_fail(-EINVAL,
			                "%s: the optimizer state of \"%s\" does not fit the rule %s of table \"%s\"; "
			                "use the rule that was exported, or import only the values",
			                table->input->file.path, name,
			                til_ps_rule_name(table->spec->options.optimizer.rule), table->spec->name);
		if (status || (status = check_type(table, tensor, column->type)))
			return status;
	}

	json_t *description = ps_input_description(table->input, name);
	bool is_malformed =
	        description && (json_unpack(description, "{s:I, s:s}", "steps", &steps, "learning_rate", &rate) ||
	                        steps < 0 || !ps_parse_real(rate, &table->learning_rate) ||
	                        ps_spec_check_learning_rate(table->spec, table->learning_rate));

	json_decref(description);
	table->steps = (uint64_t)steps;
	return is_malformed ? til_fail(-EBADMSG, "%s is damaged: its description of \"%s\" is malformed",
	                               table->input->file.path, name)
	                    : 0;
}

int ps_input_select(const struct ps_input *input, const char *name, const struct ps_table_spec *spec, unsigned flags,
                    struct ps_input_table *table)
{
	*table = (struct ps_input_table){input, spec, ps_layout_of(spec),
	                                 .learning_rate = spec->options.optimizer.learning_rate};
	if (flags & ~(unsigned)TIL_PS_IMPORT_VALUES_ONLY)
		return til_fail(-EINVAL, "an import flag is set that tillite %s lacks; upgrade the library",
		                til_version());

	int status = select_values(table, name);

	if (status || flags & TIL_PS_IMPORT_VALUES_ONLY || !table->layout.state_bytes ||
	    !ps_input_has_state(input, name))
		return status;
	return select_state(table, name);
}

int ps_input_read(struct ps_input_table *table, struct ps_item_block *block)
{
	uint64_t first = table->items_read;
	size_t count = block->count = til_min(table->item_count - first, block->capacity);
	int status = 0;

	for (uint32_t i = 0; !status && i < table->layout.column_count; i++) {
		const struct ps_column *column = &table->layout.columns[i];
		bool is_last_step = table->spec->options.expire_after && i == table->layout.column_count - 1;

		if (table->columns[i].name)
			status = read_elements(table->input, &table->columns[i], first * column->length,
			                       count * column->length, column->type, block->columns[i]);
		else if (!is_last_step)
			ps_fill(block->columns[i], count * column->length, column->type, column->initial);
		for (size_t row = 0; is_last_step && row < count; row++)
			memcpy(block->columns[i] + row * column->bytes, &(uint32_t){(uint32_t)table->steps},
			       column->bytes);
	}
	if (!status && table->ids.name)
		status = read_elements(table->input, &table->ids, first, count, TIL_PS_INT64, (char *)block->ids);
	for (size_t i = 0; ps_spec_is_sparse(table->spec) && !table->ids.name && i < count; i++)
		block->ids[i] = first + i;
	table->items_read += count;
	return status ? status : count > 0;
}
