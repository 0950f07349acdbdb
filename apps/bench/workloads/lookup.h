/* The table that the lookup cases read. Every element of a row depends on its version, so a torn row shows. */
#ifndef BENCH_LOOKUP_H
#define BENCH_LOOKUP_H

#include "workloads/rows.h"

#define LOOKUP_ROW_BYTES (ROW_LENGTH * sizeof(float))

/* @version is 0 or 1. The values stay below 2^24, where a float holds every whole number. */
static inline float lookup_value(uint32_t row, unsigned column, unsigned version)
{
	return (float)(int32_t)(((row * 17 + column) & 0x3fffff) * 2 + version);
}

/* As name_rows(), with the rows' values in batch->gradients. */
static inline size_t describe_lookup_rows(struct batch *batch, uint64_t *next, unsigned version)
{
	uint32_t first = (uint32_t)*next;
	size_t count = name_rows(batch, next, row_count());

	for (uint32_t i = 0; i < count; i++)
		for (unsigned column = 0; column < ROW_LENGTH; column++)
			batch->gradients[i][column] = lookup_value(first + i, column, version);
	return count;
}

#endif
