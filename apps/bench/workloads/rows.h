/* An embedding table under Adagrad, and the batches that the sparse workloads send to it. */
#ifndef BENCH_ROWS_H
#define BENCH_ROWS_H

#include "workloads/workloads.h"

#include <math.h>

#define TABLE SMALL_SLOTS
#define INITIAL 0.5f
#define LEARNING_RATE 0.125f
#define TOLERANCE 1e-5f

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

static inline unsigned describe_rows(struct til_ps_table_options *tables)
{
	small_tables(tables);
	tables[TABLE] = summing_table(0);
	tables[TABLE].row_length = ROW_LENGTH;
	tables[TABLE].initial_mean = INITIAL;
	tables[TABLE].optimizer = til_ps_optimizer_defaults(TIL_PS_ADAGRAD, LEARNING_RATE);
	return TABLE + 1;
}

static inline uint64_t id_of(uint64_t row)
{
	return row * UINT64_C(0xff51afd7ed558ccd);
}

static inline float sign_of(unsigned column)
{
	return column % 3 ? 1 : -1;
}

static inline void set_gradient(float *row, float gradient)
{
	for (unsigned column = 0; column < ROW_LENGTH; column++)
		row[column] = sign_of(column) * gradient;
}

static inline void check_columns(const float *row, float moved, float mirror_moved)
{
	unsigned near = 0;

	for (unsigned column = 0; column < ROW_LENGTH; column++)
		near += fabsf(row[column] - INITIAL - (sign_of(column) > 0 ? moved : mirror_moved)) <= TOLERANCE;
	node.wrong += near != ROW_LENGTH;
}

static inline void check_row(const float *row, float moved)
{
	check_columns(row, moved, -moved);
}

static inline struct request *aim(struct batch *batch, unsigned table, enum til_ps_operation operation, size_t count)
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

#endif
