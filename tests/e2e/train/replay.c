/*
 * A worker that replays recorded pushes. For each folder given, it opens the table that `options` describes, applies
 * the records of `pushes-RANK`, and writes the last values to `result-RANK`. Given a checkpoint-dir, it then saves.
 *
 * A record is a learning rate (double), a count of ids (uint64), the ids and the values. The first sets the table.
 */
#include "protocol/table_spec.h"

#include <err.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_checkpoint.h>

#define CHECK(call) ((call) < 0 ? errx(1, "%s: %s", #call, til_last_error()) : (void)0)

struct record {
	double learning_rate;
	uint64_t count;
	size_t bytes;
	uint64_t ids[1 << 12];
	char values[1 << 20];
};

static FILE *open_in(const char *folder, const char *name, int rank, const char *mode)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), rank < 0 ? "%s/%s" : "%s/%s-%d", folder, name, rank);

	FILE *file = fopen(path, mode);

	if (!file)
		err(1, "%s", path);
	return file;
}

static struct til_ps_table_options read_options(const char *folder)
{
	struct ps_table_spec spec = {.options = {.size = sizeof(spec.options), .name = folder}};
	FILE *file = open_in(folder, "options", -1, "r");

	for (char name[64], value[64]; fscanf(file, "%63s %63s", name, value) == 2;) {
		const struct ps_spec_field *field = ps_spec_fields;

		while (field->name && strcmp(field->name, name) != 0)
			field++;
		if (!field->name || !ps_spec_field_parse(&spec, field, value))
			errx(1, "%s: bad option %s %s", folder, name, value);
	}
	fclose(file);
	return spec.options;
}

static bool read_record(FILE *file, const struct til_ps_table_options *options, struct record *record)
{
	if (fread(&record->learning_rate, 8, 1, file) != 1 || fread(&record->count, 8, 1, file) != 1)
		return false;
	record->bytes =
	        (options->length ? options->length : record->count * options->row_length) * ps_type_size(options->type);
	if (record->count * 8 > sizeof(record->ids) || record->bytes > sizeof(record->values) ||
	    fread(record->ids, 8, record->count, file) != record->count ||
	    fread(record->values, 1, record->bytes, file) != record->bytes)
		errx(1, "%s: bad record", options->name);
	return true;
}

static void apply(struct til_ps_table *table, bool dense, enum til_ps_operation operation, struct record *record)
{
	const void *values = operation == TIL_PS_PULL ? NULL : record->values;
	void *result = operation == TIL_PS_PULL ? record->values : NULL;
	struct til_ps_request *request;

	if (dense)
		CHECK(til_ps_start(table, operation, values, result, NULL, &request));
	else
		CHECK(til_ps_start_rows(table, operation, record->ids, record->count, values, result, NULL, &request));
	CHECK(til_ps_wait(request));
}

static void replay(struct til_ps *ps, const char *folder)
{
	static struct record whole, push;
	struct til_ps_table_options options = read_options(folder);
	FILE *pushes = open_in(folder, "pushes", til_ps_rank(ps), "r"),
	     *result = open_in(folder, "result", til_ps_rank(ps), "w");
	double learning_rate = options.optimizer.learning_rate;
	struct til_ps_table *table;

	CHECK(til_ps_table_open(ps, &options, &table));
	if (read_record(pushes, &options, &whole) && til_ps_rank(ps) == 0)
		apply(table, options.length, TIL_PS_SET, &whole);
	CHECK(til_ps_barrier(ps));
	while (read_record(pushes, &options, &push)) {
		if (push.learning_rate != learning_rate)
			CHECK(til_ps_set_learning_rate(table, learning_rate = push.learning_rate));
		apply(table, options.length, TIL_PS_PUSH, &push);
	}
	apply(table, options.length, TIL_PS_PULL, &whole);
	if (fwrite(whole.values, 1, whole.bytes, result) != whole.bytes || fclose(result))
		err(1, "%s", folder);
	fclose(pushes);
}

int main(int argc, char **argv)
{
	struct til_ps *ps;

	CHECK(til_ps_open(NULL, &ps));
	for (int i = 1; i < argc; i++)
		replay(ps, argv[i]);
	if (getenv("TILLITE_CHECKPOINT_DIR"))
		CHECK(til_ps_checkpoint(ps));
	CHECK(til_ps_close(ps));
	return 0;
}
