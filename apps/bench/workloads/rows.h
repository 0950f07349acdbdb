/* An embedding table under Adagrad, its gradients, and the check of its rows. */
#ifndef BENCH_ROWS_H
#define BENCH_ROWS_H

#include "workloads/workloads.h"

#include <math.h>

#define TABLE SMALL_SLOTS
#define INITIAL 0.5f
#define LEARNING_RATE 0.125f
#define TOLERANCE 1e-5f

static inline unsigned describe_rows(struct til_ps_table_options *tables)
{
	small_tables(tables);
	tables[TABLE] = summing_table(0);
	tables[TABLE].row_length = ROW_LENGTH;
	tables[TABLE].initial_mean = INITIAL;
	tables[TABLE].optimizer = til_ps_optimizer_defaults(TIL_PS_ADAGRAD, LEARNING_RATE);
	return TABLE + 1;
}

static inline float sign_of(unsigned column)
{
	return column % 3 ? 1 : -1;
}

static inline void set_gradients(struct batch *batch, float gradient)
{
	for (unsigned i = 0; i < BATCH_IDS; i++)
		for (unsigned column = 0; column < ROW_LENGTH; column++)
			batch->gradients[i][column] = sign_of(column) * gradient;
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

#endif
