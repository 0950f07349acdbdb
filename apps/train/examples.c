#include "examples.h"

#include "try.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The first class whose label is not below @label. */
static size_t place_of(const struct example_files *files, double label)
{
	size_t low = 0, high = files->class_count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (files->labels[middle] < label)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static size_t class_of(const struct example_files *files, double label)
{
	size_t place = place_of(files, label);

	return place < files->class_count && files->labels[place] == label ? place : files->class_count;
}

static int add_class(struct example_files *files, double label)
{
	size_t place = place_of(files, label);

	if (label != floor(label))
		return til_fail(-EBADMSG,
		                "%s:%" PRIu64
		                ": the label %g is no whole number; this program classifies, and does no regression",
		                files->train.input.path, files->train.line_number, label);
	if (files->class_count == CLASSES_MAX)
		return til_fail(-EBADMSG, "%s:%" PRIu64 ": the label %g is past the limit of %d different ones",
		                files->train.input.path, files->train.line_number, label, CLASSES_MAX);
	memmove(&files->labels[place + 1], &files->labels[place], (files->class_count++ - place) * sizeof(label));
	files->labels[place] = label;
	return 0;
}

static int survey_training(struct example_files *files)
{
	const char *path = files->train.input.path;
	double label, previous = NAN;
	uint64_t label_runs = 0;
	int status;

	for (; (status = libsvm_next_example(&files->train, &label)) == 1; files->train_count++) {
		if (class_of(files, label) == files->class_count)
			TRY(add_class(files, label));
		label_runs += label != previous;
		previous = label;
	}
	TRY(status);
	if (!files->train_count)
		return til_fail(-EBADMSG, "%s holds no examples", path);
	if (files->class_count < 2)
		return til_fail(-EBADMSG, "every example in %s has the label %g; training needs two classes", path,
		                previous);
	if (label_runs == files->class_count && files->train_count > 100)
		til_log(TIL_LOG_WARNING, "%s is sorted by label, and is read in order; shuffle it with `shuf`", path);
	return libsvm_rewind(&files->train);
}

static int measure_norm(struct example_files *files)
{
	enum {
		SAMPLE = 1000
	};
	double label, squares = 0;
	uint64_t count = 0, index;
	float value;
	int status;

	for (; count < SAMPLE && count < files->train_count; count++) {
		TRY(libsvm_next_example(&files->train, &label));
		while ((status = libsvm_next_feature(&files->train, &index, &value)) == 1)
			squares += (double)value * value;
		TRY(status);
	}
	files->typical_norm = sqrt(squares / (double)count);
	return libsvm_rewind(&files->train);
}

/* Read the whole test file now, features included, since an error in it would otherwise show only after training. */
static int survey_test(struct example_files *files)
{
	struct libsvm *test = &files->test;
	uint64_t unknown = 0, unknown_line = 0, index;
	double label, unknown_label = 0;
	float value;
	int status;

	for (; (status = libsvm_next_example(test, &label)) == 1; files->test_count++) {
		if (class_of(files, label) == files->class_count && !unknown++) {
			unknown_line = test->line_number;
			unknown_label = label;
		}
		while ((status = libsvm_next_feature(test, &index, &value)) == 1)
			;
		TRY(status);
	}
	TRY(status);
	if (!files->test_count)
		return til_fail(-EBADMSG, "%s holds no examples", test->input.path);
	if (unknown && (files->class_count == 2 || unknown == files->test_count))
		return til_fail(-EBADMSG,
		                "%s:%" PRIu64
		                ": the label %g is not in %s, whose labels go from %g to %g; label both alike",
		                test->input.path, unknown_line, unknown_label, files->train.input.path,
		                files->labels[0], files->labels[files->class_count - 1]);
	if (unknown)
		til_log(TIL_LOG_WARNING,
		        "%s: %" PRIu64 " examples have labels that training lacks, such as %g, and count as wrong",
		        test->input.path, unknown, unknown_label);
	return libsvm_rewind(test);
}

int example_files_open(struct example_files *files, const char *train_path, const char *test_path)
{
	memset(files, 0, sizeof(*files));
	TRY(libsvm_open(&files->train, train_path));
	TRY(libsvm_open(&files->test, test_path));
	TRY(survey_training(files));
	TRY(measure_norm(files));
	return survey_test(files);
}

void example_files_close(struct example_files *files)
{
	libsvm_close(&files->train);
	libsvm_close(&files->test);
}

/* An example has at least one feature, so one capacity serves for all the arrays. */
static int grow(struct batch *batch)
{
	size_t capacity = batch->capacity ? 2 * batch->capacity : 1024;
	void *ids = reallocarray(batch->ids, capacity, sizeof(*batch->ids));
	void *values = reallocarray(batch->values, capacity, sizeof(*batch->values));
	void *examples = reallocarray(batch->examples, capacity, sizeof(*batch->examples));
	void *rows = reallocarray(batch->rows, capacity, batch->row_length * sizeof(*batch->rows));

	batch->ids = ids ? ids : batch->ids;
	batch->values = values ? values : batch->values;
	batch->examples = examples ? examples : batch->examples;
	batch->rows = rows ? rows : batch->rows;
	if (!ids || !values || !examples || !rows)
		return til_fail(-ENOMEM, "no memory for a batch of %zu features; lower --batch", capacity);
	batch->capacity = capacity;
	return 0;
}

static int add_example(struct batch *batch, struct libsvm *reader, size_t class)
{
	size_t begin = batch->feature_count;
	uint64_t id = LIBSVM_RESERVED_INDEX;
	float value = 1;
	int status;

	do {
		if (batch->feature_count == batch->capacity)
			TRY(grow(batch));
		batch->ids[batch->feature_count] = id;
		batch->values[batch->feature_count++] = value;
	} while ((status = libsvm_next_feature(reader, &id, &value)) == 1);
	batch->examples[batch->example_count++] = (struct example){class, begin, batch->feature_count};
	return status;
}

static int expect_example(struct libsvm *reader, double *label)
{
	int status = libsvm_next_example(reader, label);

	return status ? status : til_fail(-EBADMSG, "%s has become shorter since training began", reader->input.path);
}

int batch_read(struct batch *batch, const struct example_files *files, struct libsvm *reader, uint64_t count,
               uint64_t rank, uint64_t workers)
{
	batch->example_count = batch->feature_count = 0;
	for (uint64_t i = 0; i < count; i++) {
		double label;

		TRY(expect_example(reader, &label));
		if (reader == &files->train && class_of(files, label) == files->class_count)
			return til_fail(-EBADMSG, "%s has changed since training began", reader->input.path);
		if (i % workers == rank)
			TRY(add_example(batch, reader, class_of(files, label)));
	}
	return 0;
}

int examples_skip(struct libsvm *reader, uint64_t count)
{
	for (double label; count; count--)
		TRY(expect_example(reader, &label));
	return 0;
}

void batch_free(struct batch *batch)
{
	free(batch->ids);
	free(batch->values);
	free(batch->examples);
	free(batch->rows);
}
