/* What a table's rule needs: a formula, state beside the values, and scalars for each step. */
#ifndef PS_OPTIMIZER_H
#define PS_OPTIMIZER_H

#include "kernels/kernels.h"

#define PS_COLUMNS_MAX 4

/*
 * A table is a list of items, each with a column of values and up to two of state. An item is a row of a
 * sparse table or of a dense one with row-wise state; otherwise it is an element. The columns are in the state type,
 * unless the values are stored in 16 bits. A row that can expire has one more column: the step of its last change.
 */
struct ps_layout {
	uint32_t item_length; /* Elements of value. */
	uint32_t column_count;
	size_t item_bytes;  /* Over all columns. */
	size_t wide_bytes;  /* Of an item's values, in the state type. */
	size_t state_bytes; /* Of its optimizer's state. */
	struct ps_column {
		const char *name; /* As checkpoints store it. */
		uint32_t length;  /* Elements per item. */
		enum til_ps_type type;
		size_t bytes;
		double initial; /* Of state. */
	} columns[PS_COLUMNS_MAX];
};

enum ps_formula ps_formula_of(const struct ps_table_spec *spec);
struct ps_layout ps_layout_of(const struct ps_table_spec *spec);

/* Whether an update depends on the number of its step, so that every shard must count every step. */
bool ps_steps_matter(const struct ps_table_spec *spec);
void ps_scalars_compute(const struct ps_table_spec *spec, double learning_rate, uint32_t workers,
                        struct ps_update *update);

#endif
