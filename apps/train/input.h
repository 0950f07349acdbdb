/* A data file, gzipped or not. Every error names it. */
#ifndef TRAIN_INPUT_H
#define TRAIN_INPUT_H

#include <sys/types.h>
#include <tillite/base.h>
#include <zlib.h>

struct input {
	const char *path; /* Not copied: it must outlive the input. */
	gzFile file;
};

int input_open(struct input *input, const char *path);
void input_close(struct input *input);
/* Returns how many bytes were read, fewer than @bytes only at the end, or an error. */
ssize_t input_read(struct input *input, void *to, size_t bytes);
int input_rewind(struct input *input);
/* Recognise, from its first bytes, a kind of file that is often given by mistake. Returns advice, or NULL. */
const char *input_foreign_kind(const void *start, size_t bytes);

#endif
