/* Making a checkpoint from a safetensors file, outside any job. It has one shard, and restores on any number. */
#include "input.h"
#include "shard_file.h"

#include <errno.h>
#include <string.h>

struct imported_table {
	struct ps_table_spec spec;
	struct ps_input_table input;
};

struct import {
	struct ps_input input;
	const char *const *options;
	unsigned flags;
	struct imported_table *tables;
	size_t count;
};

static int set_option(struct ps_table_spec *spec, const char *option)
{
	size_t length = strcspn(option, "=");
	const struct ps_spec_field *field = ps_spec_fields;

	while (field->name && (strlen(field->name) != length || strncmp(field->name, option, length) != 0))
		field++;
	if (!field->name || !option[length])
		return til_fail(-EINVAL,
		                "\"%s\" sets no table option; write NAME=VALUE, as in rule=adagrad or storage=bfloat16",
		                option);
	if (!ps_spec_field_parse(spec, field, option + length + 1))
		return til_fail(-EINVAL, "\"%s\" is no value for the table option %s", option + length + 1,
		                field->name);
	return 0;
}

static bool is_rule(const char *option)
{
	return !strncmp(option, "rule=", strlen("rule="));
}

/* A new rule brings its own defaults, so it is set before the other options. */
static int set_options(struct ps_table_spec *spec, const char *const *options)
{
	struct til_ps_optimizer *optimizer = &spec->options.optimizer;
	enum til_ps_rule before = optimizer->rule;
	int status = 0;

	for (const char *const *option = options; !status && option && *option; option++)
		if (is_rule(*option))
			status = set_option(spec, *option);
	if (optimizer->rule != before)
		*optimizer = til_ps_optimizer_defaults(optimizer->rule, optimizer->rule >= TIL_PS_SGD ? 0.01 : 0);
	for (const char *const *option = options; !status && option && *option; option++)
		status = set_option(spec, *option);
	return status ? status : ps_spec_check(spec);
}

/* For a tensor that no export describes. One with two dimensions is taken for an embedding. */
static int guess_options(const struct ps_input *input, const char *source, struct til_ps_table_options *options)
{
	struct ps_input_tensor values;
	int status = ps_input_find_values(input, source, &values);

	if (status)
		return status;
	if (!values.elements)
		return til_fail(-EINVAL, "%s: \"%s\" is empty; name the tables to import", input->file.path,
		                values.name);
	options->size = sizeof(*options);
	options->type = ps_state_type(values.type);
	if (values.dimension_count == 2)
		options->row_length = (uint32_t)til_min(values.elements / values.rows, UINT32_MAX);
	else
		options->length = values.elements;
	return 0;
}

static int add_table(struct import *import, const char *name, size_t name_length, const char *source)
{
	struct imported_table *table = &import->tables[import->count++];
	const char *path = import->input.file.path;

	if (name_length >= TIL_PS_NAME_MAX)
		return til_fail(-EINVAL, "\"%.*s\" is too long a name for a table; give it another, as NAME=TENSOR",
		                (int)name_length, name);
	memcpy(table->spec.name, name, name_length);
	if (ps_spec_is_counters(&table->spec))
		return til_fail(-EINVAL, "the name \"%s\" is reserved; give the table another, as NAME=TENSOR",
		                table->spec.name);

	json_t *description = ps_input_description(&import->input, source);
	int status = description ? ps_options_parse(json_object_get(description, "options"), &table->spec)
	                         : guess_options(&import->input, source, &table->spec.options);

	if (status && description)
		til_fail(status, "%s is damaged: %s", path, til_last_error());
	json_decref(description);

	double exported_rate = table->spec.options.optimizer.learning_rate;

	if (status || (status = set_options(&table->spec, import->options)) ||
	    (status = ps_input_select(&import->input, source, &table->spec, import->flags, &table->input)))
		return status;
	if (table->spec.options.optimizer.learning_rate != exported_rate)
		table->input.learning_rate = table->spec.options.optimizer.learning_rate;
	if (!table->input.layout.state_bytes && !(import->flags & TIL_PS_IMPORT_VALUES_ONLY) &&
	    ps_input_has_state(&import->input, source))
		return til_fail(-EINVAL,
		                "%s has optimizer state for \"%s\"; give the option rule that it belongs to, or import "
		                "only the values",
		                path, source);
	return 0;
}

static size_t length_without(const char *name, const char *suffix)
{
	size_t length = strlen(name), cut = strlen(suffix);

	return length > cut && !strcmp(name + length - cut, suffix) ? length - cut : length;
}

/* A tensor NAME/PART belongs to table NAME if the file has that table's values. */
static int add_every_table(struct import *import)
{
	const char *key;
	json_t *entry;
	int status = 0;

	json_object_foreach (import->input.header, key, entry) {
		const char *slash = strrchr(key, '/');
		char stem[PATH_MAX];

		snprintf(stem, sizeof(stem), "%.*s", slash ? (int)(slash - key) : 0, key);

		json_t *own = ps_input_description(&import->input, key);
		bool is_exported = own;
		bool is_part =
		        !is_exported && slash &&
		        (ps_input_has(&import->input, stem, "values") || json_object_get(import->input.header, stem));

		json_decref(own);
		if (is_part && !strcmp(slash, "/values"))
			status = add_table(import, stem, strlen(stem), stem);
		else if (!is_part && strcmp(key, "__metadata__") != 0)
			status =
			        add_table(import, key, is_exported ? strlen(key) : length_without(key, ".weight"), key);
		if (status)
			return status;
	}
	return import->count ? 0 : til_fail(-EINVAL, "%s holds no tensors", import->input.file.path);
}

static int read_items(void *table, struct ps_item_block *block)
{
	return ps_input_read(table, block);
}

static int write_checkpoint(struct import *import, const char *dir)
{
	struct ps_part_source *sources = calloc(import->count + 1, sizeof(*sources));
	struct ps_checkpoint_summary summary = {0};
	char *receipt = NULL;

	if (!sources)
		return ps_fail_memory();
	for (size_t i = 0; i < import->count; i++) {
		struct ps_input_table *input = &import->tables[i].input;
		struct ps_part part = {
		        .item_count = input->item_count, .steps = input->steps, .learning_rate = input->learning_rate};

		sources[i] = (struct ps_part_source){input->spec, part, read_items, .context = input};
	}

	int status = ps_checkpoint_prepare(dir, &summary.number);

	if (!status)
		status = ps_shard_file_write(sources, import->count, dir, summary.number, 0, NULL, &receipt);
	if (!status)
		status = ps_checkpoint_commit(dir, &summary, &receipt, 1, 0);
	if (status)
		ps_checkpoint_discard(dir, summary.number);
	free(receipt);
	free(sources);
	return status;
}

/* A job would resume from the new checkpoint, and so lose the tables of an earlier one. */
static int write_first_checkpoint(struct import *import, const char *dir)
{
	int lock = ps_checkpoint_lock(dir);
	uint64_t *numbers = NULL;
	size_t count = 0;
	int status = lock < 0 ? lock : til_ps_saved_list(dir, &numbers, &count);

	if (!status && count)
		status = til_fail(-EEXIST, "%s already has a checkpoint; import into a new folder", dir);
	if (!status)
		status = write_checkpoint(import, dir);
	if (lock >= 0)
		ps_checkpoint_unlock(lock);
	free(numbers);
	return status;
}

static int add_tables(struct import *import, const char *const *tables)
{
	size_t count = 0;
	int status = 0;

	while (tables && tables[count])
		count++;
	import->tables = calloc(count + json_object_size(import->input.header) + 1, sizeof(*import->tables));
	if (!import->tables)
		return ps_fail_memory();
	if (!count)
		return add_every_table(import);
	for (size_t i = 0; !status && i < count; i++) {
		size_t length = strcspn(tables[i], "=");

		status = add_table(import, tables[i], length, tables[i][length] ? tables[i] + length + 1 : tables[i]);
	}
	return status;
}

int til_ps_saved_import(const char *file, const char *dir, const char *const *tables, const char *const *options,
                        unsigned flags)
{
	struct import import = {.options = options, .flags = flags};

	if (!file || !dir || !*dir)
		return til_fail(-EINVAL, "an import needs a file and a folder");

	int status = ps_input_open(&import.input, file);

	if (!status)
		status = add_tables(&import, tables);
	if (!status)
		status = write_first_checkpoint(&import, dir);
	free(import.tables);
	ps_input_close(&import.input);
	return status;
}
