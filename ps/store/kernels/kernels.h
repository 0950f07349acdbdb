/*
 * The vector kernels. One body is compiled for each instruction set. It uses only correctly rounded operations and
 * never fuses them, so every set gives the same bits, however a range is aligned or cut into calls.
 */
#ifndef PS_KERNELS_H
#define PS_KERNELS_H

#include "store/bucket.h"
#include "store/store.h"

#include <tillite/ps_collective.h>

/* The rules, less those that differ only in their scalars, in order of how much state they have. */
enum ps_formula {
	PS_FORMULA_ADD,
	PS_FORMULA_ASSIGN,
	PS_FORMULA_SGD,
	PS_FORMULA_MOMENTUM,
	PS_FORMULA_ADAGRAD,
	PS_FORMULA_ROWWISE,
	PS_FORMULA_ADAM,
	PS_FORMULA_FTRL,
	PS_FORMULA_COUNT,
};

/* Places in struct ps_update. The formulas share them. */
enum ps_scalar {
	PS_DIVISOR = 0,        /* Add and assign: of the gradient. */
	PS_GRADIENT_SCALE = 0, /* Optimizers: the divisor's reciprocal. */
	PS_RATE = 1,           /* FTRL's is 1 / alpha. */
	PS_WEIGHT_DECAY = 2,
	PS_EPSILON = 3,
	PS_FIRST_KEEP = 4, /* moment = keep * moment + gain * gradient */
	PS_FIRST_GAIN = 5,
	PS_SECOND_KEEP = 6,
	PS_SECOND_GAIN = 7,
	PS_ROOT_SCALE = 8, /* Adam's correction of the second moment. */
	PS_SHRINK = 9,     /* AdamW's decoupled decay. */
	PS_NESTEROV = 6,
	PS_FTRL_BETA = 3,
	PS_FTRL_L1 = 4,
	PS_FTRL_L2 = 5,
};

/*
 * Apply a formula to @bytes of values, whose state lies @state_offset and twice that after them. The gradient is
 * @gradient plus, unless it is NULL, @addend. The row-wise formula takes one row.
 */
typedef void ps_span_fn(const struct ps_update *update, char *values, size_t state_offset, const char *gradient,
                        const char *addend, size_t bytes);
/* The same for scattered rows, each with its state right after its @bytes of values. */
typedef void ps_rows_fn(const struct ps_update *update, char *const *rows, size_t count, const char *gradients,
                        size_t bytes);
typedef void ps_convert_fn(void *to, const void *from, size_t count);
typedef void ps_reduce_fn(void *wide, const void *from, size_t count, enum til_ps_reduction reduction);

/* Integers have the first two formulas only; 16-bit floats have none, and no divide() or sum(). */
struct ps_typed_kernels {
	ps_convert_fn *widen;
	ps_convert_fn *narrow;
	ps_reduce_fn *reduce;
	void (*divide)(void *wide, size_t count, uint32_t divisor);
	/* Add two or more @sources in order and divide, into @result and, unless it is NULL, @copy. */
	void (*sum)(char *result, char *copy, const char *const *sources, unsigned source_count, size_t count,
	            uint32_t divisor);
	ps_span_fn *span[PS_FORMULA_COUNT];
	ps_rows_fn *rows[PS_FORMULA_COUNT];
	/* 16-bit floats only. Copy scattered rows to @wide, end to end: @bytes of float32 values, then their state. */
	void (*widen_rows)(char *wide, char *const *rows, size_t count, size_t bytes, size_t state_bytes);
	/* Copy them back, rounding the values of row i stochastically with the random stream keys[i]. */
	void (*round_rows)(char *const *rows, const char *wide, const uint32_t *keys, size_t count, size_t bytes,
	                   size_t state_bytes);
};

struct ps_kernels {
	const char *name;
	const struct ps_typed_kernels *of[TIL_PS_INT64 + 1];
	/* The number of each id's bucket, as ps_index_bucket() finds it. */
	void (*choose_buckets)(uint32_t *numbers, const char *ids, size_t count, uint32_t mask, uint32_t bucket_count);
	/* ps_bucket_find() for each id. Returns how many were not found, and lists their places in @missed. */
	size_t (*search_buckets)(uint32_t *rows, char *const *buckets, const char *ids, size_t count, uint8_t *missed);
	/* Copy the first @bytes of each row, a multiple of 4, one after the other. */
	void (*gather)(char *to, char *const *rows, size_t count, size_t bytes);
	/* Whether any word of @values has a bit of @tops set after (word & @exponents) + @carries. */
	bool (*any_carry)(const char *values, size_t bytes, uint64_t exponents, uint64_t carries, uint64_t tops);
	/* Numbers @first to @first + @count of the random stream @key: standard normal, or uniform in (-1, 1). */
	void (*draw)(float *to, uint64_t key, uint32_t first, size_t count, bool normal);
};

extern const struct ps_kernels ps_kernels_portable, ps_kernels_avx2, ps_kernels_avx512;

/* The best that this CPU runs. */
extern const struct ps_kernels *ps_kernels;
/* Every set that this CPU runs, best first, and then NULL. */
const struct ps_kernels *ps_kernels_supported(unsigned index);

#endif
