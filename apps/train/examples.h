/* LIBSVM files as a classifier sees them: classes in place of labels, and batches in place of lines. */
#ifndef TRAIN_EXAMPLES_H
#define TRAIN_EXAMPLES_H

#include "libsvm.h"

#define CLASSES_MAX 1024

struct example_files {
	struct libsvm train;
	struct libsvm test;
	uint64_t train_count;
	uint64_t test_count;
	double typical_norm; /* The root mean square of the first training examples' lengths. */
	size_t class_count;
	double labels[CLASSES_MAX]; /* Each class's label, in ascending order. */
};

/* Some examples' features, end to end. Each example starts with the bias, a feature that is always 1. */
struct batch {
	size_t example_count;
	size_t feature_count;
	size_t capacity;
	uint64_t *ids;
	float *values;
	struct example {
		size_t class; /* The class count, if training never saw the label. */
		size_t begin; /* Its features are [begin, end) of ids and values. */
		size_t end;
	} * examples;
	size_t row_length;
	float *rows; /* Room for @row_length numbers per feature. */
};

/* Read both files once, to count the examples and find the classes. Close them even after an error. */
int example_files_open(struct example_files *files, const char *train_path, const char *test_path);
void example_files_close(struct example_files *files);

/* Read the next @count examples of @reader, and keep those whose place, modulo @workers, is @rank. */
int batch_read(struct batch *batch, const struct example_files *files, struct libsvm *reader, uint64_t count,
               uint64_t rank, uint64_t workers);
int examples_skip(struct libsvm *reader, uint64_t count);
void batch_free(struct batch *batch);

#endif
