/* LIBSVM text, read an example at a time: `label index:value index:value ...` on each line. */
#ifndef TRAIN_LIBSVM_H
#define TRAIN_LIBSVM_H

#include "input.h"

/* The index that the model keeps for its bias. */
#define LIBSVM_RESERVED_INDEX UINT64_MAX

struct libsvm {
	struct input input;
	char *buffer;
	size_t capacity;
	size_t begin; /* buffer[begin, end) has been read but not parsed. */
	size_t end;
	bool at_end;
	uint64_t line_number;
	char *rest; /* The unparsed part of the current line. */
};

/* libsvm_close() must follow, even after an error. */
int libsvm_open(struct libsvm *reader, const char *path);
void libsvm_close(struct libsvm *reader);
int libsvm_rewind(struct libsvm *reader);

/* Go to the next example. Returns 1, or 0 at the end of the file. */
int libsvm_next_example(struct libsvm *reader, double *label);
/* Read its next feature. Returns 1, or 0 after its last. Features that are not wanted need not be read. */
int libsvm_next_feature(struct libsvm *reader, uint64_t *index, float *value);

#endif
