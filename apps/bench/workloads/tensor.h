/* A dense table that sums, and the same values pushed to it again and again, so that every result is known. */
#ifndef BENCH_TENSOR_H
#define BENCH_TENSOR_H

#include "node.h"

/* A prime, so that a misplaced packet shows; and small, so that sums stay exact for a million pushes. */
#define PATTERN_PERIOD 13
#define EXACT_PUSHES ((1 << 24) / PATTERN_PERIOD)

struct tensor {
	struct request request;
	float *values;
	float *result;
	size_t length;
	uint64_t pushes;
};

/* Tensors with the same @phase have the same values. */
void tensor_make(struct tensor *tensor, unsigned table, unsigned phase);
/* The tensor's one request, which the caller must then start. */
struct request *tensor_request(struct tensor *tensor, enum til_ps_operation operation);
/* Count the latest result as wrong unless it holds every push exactly once. */
void tensor_check(const struct tensor *tensor);
/* A push returns nothing, so pull the table to check it. Then zero it, before its sums grow enough to be rounded. */
void tensor_check_pushes(struct tensor *tensor);

#endif
