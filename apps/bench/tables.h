/* What workloads and systems both know of the tables: their shapes, the rows' ids, and the rows that are served. */
#ifndef BENCH_TABLES_H
#define BENCH_TABLES_H

#include "node.h"

#define SMALL_LENGTH 16
#define ROW_LENGTH 16
#define BATCH_IDS 1024

/* An async float32 table that sums. */
static inline struct til_ps_table_options summing_table(uint64_t length)
{
	return (struct til_ps_table_options){
	        .size = sizeof(struct til_ps_table_options),
	        .length = length,
	        .consistency = TIL_PS_ASYNC,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_SUM, 0),
	};
}

struct batch {
	_Alignas(64) float gradients[BATCH_IDS][ROW_LENGTH];
	float pulled[BATCH_IDS][ROW_LENGTH];
	uint64_t ids[BATCH_IDS];
	struct request request;
};

static inline uint64_t row_count(void)
{
	return node.bench_case->size / (node.is_short ? 10 : 1);
}

static inline uint64_t id_of(uint64_t row)
{
	return row * UINT64_C(0xff51afd7ed558ccd);
}

static inline struct request *batch_request(struct batch *batch, unsigned table, enum til_ps_operation operation,
                                            size_t count)
{
	batch->request = (struct request){operation, table, batch->gradients, batch->pulled, batch->ids, count};
	return &batch->request;
}

/* Fill in the ids of up to one batch of rows, from *@next to @end, and advance *@next past them. */
static inline size_t name_rows(struct batch *batch, uint64_t *next, uint64_t end)
{
	size_t count = 0;

	while (count < BATCH_IDS && *next < end)
		batch->ids[count++] = id_of((*next)++);
	return count;
}

/* The table that the lookup cases read. Every element of a row depends on its version, so a torn row shows. */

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
