/*
 * The kernels of one state type: ELEMENT, in a VECTOR, with functions named by TYPED(). A float also defines SCALARS,
 * its member of struct ps_update; an integer defines WRAPPING, its unsigned vector.
 */

INLINE VECTOR TYPED(load)(const char *from, size_t bytes)
{
	return (VECTOR)load(from, bytes);
}

INLINE void TYPED(store)(char *to, VECTOR lanes, size_t bytes)
{
	store(to, (vu32)lanes, bytes);
}

INLINE VECTOR TYPED(add)(VECTOR left, VECTOR right)
{
#ifdef WRAPPING
	return (VECTOR)((WRAPPING)left + (WRAPPING)right);
#else
	return left + right;
#endif
}

/* A NaN on either side wins a minimum or a maximum, so that the order of arrival cannot hide it. */
INLINE void TYPED(combine)(char *wide, VECTOR from, size_t bytes, enum til_ps_reduction reduction)
{
	VECTOR held = TYPED(load)(wide, bytes), same = from;

	if (reduction == TIL_PS_REDUCE_MIN)
		held = SELECT((from < held) | (from != same), from, held);
	else if (reduction == TIL_PS_REDUCE_MAX)
		held = SELECT((from > held) | (from != same), from, held);
	else
		held = TYPED(add)(held, from);
	TYPED(store)(wide, held, bytes);
}

KERNEL void TYPED(reduce)(void *wide, const void *from, size_t count, enum til_ps_reduction reduction)
{
	EACH_VECTOR_FETCHING(at, size, count * sizeof(ELEMENT), true, prefetch_ahead((char *)wide + at), {
		TYPED(combine)((char *)wide + at, TYPED(load)((const char *)from + at, size), size, reduction);
	});
}

KERNEL void TYPED(copy)(void *to, const void *from, size_t count)
{
	if (count * sizeof(ELEMENT) == VECTOR_BYTES)
		store(to, load(from, VECTOR_BYTES), VECTOR_BYTES);
	else if (count)
		memmove(to, from, count * sizeof(ELEMENT));
}

KERNEL void TYPED(divide)(void *wide, size_t count, uint32_t divisor)
{
	char *values = wide;

	EACH_VECTOR(at, size, count * sizeof(ELEMENT),
	            TYPED(store)(values + at, TYPED(load)(values + at, size) / (ELEMENT)divisor, size));
}

INLINE void TYPED(sum_of)(char *result, char *copy, const char *const *sources, unsigned source_count, size_t bytes,
                          uint32_t divisor)
{
	const char *first = sources[0], *second = sources[1];

	EACH_VECTOR(at, size, bytes, {
		VECTOR lanes = TYPED(add)(TYPED(load)(first + at, size), TYPED(load)(second + at, size));

		for (unsigned source = 2; source < source_count; source++)
			lanes = TYPED(add)(lanes, TYPED(load)(sources[source] + at, size));
		if (divisor > 1)
			lanes /= (ELEMENT)divisor;
		TYPED(store)(result + at, lanes, size);
		if (copy)
			TYPED(store)(copy + at, lanes, size);
	});
}

KERNEL void TYPED(sum)(char *result, char *copy, const char *const *sources, unsigned source_count, size_t count,
                       uint32_t divisor)
{
	/* The constants give the usual case a loop of its own. */
	if (source_count == 2 && divisor == 1)
		TYPED(sum_of)(result, copy, sources, 2, count * sizeof(ELEMENT), 1);
	else
		TYPED(sum_of)(result, copy, sources, source_count, count * sizeof(ELEMENT), divisor);
}

INLINE VECTOR TYPED(gradient)(const char *gradient, const char *addend, size_t at, size_t bytes)
{
	VECTOR lanes = TYPED(load)(gradient + at, bytes);

	return addend ? TYPED(add)(TYPED(load)(addend + at, bytes), lanes) : lanes;
}

#ifdef SCALARS
#include "formulas.h"
#else
INLINE void TYPED(apply)(enum ps_formula formula, const struct ps_update *update, char *values, size_t state_offset,
                         const char *gradient, const char *addend, size_t bytes, bool streams)
{
	(void)update;
	EACH_VECTOR_FETCHING(at, size, bytes, streams,
	                     prefetch_columns_ahead(formula, values, state_offset, addend, at), {
		                     VECTOR lanes = TYPED(gradient)(gradient, addend, at, size);

		                     if (formula == PS_FORMULA_ADD)
			                     lanes = TYPED(add)(TYPED(load)(values + at, size), lanes);
		                     TYPED(store)(values + at, lanes, size);
	                     });
}
#endif

/* The copy of @update lets its scalars stay in registers across stores. */
#define DEFINE_FORMULA(name, formula)                                                                                  \
	KERNEL void TYPED(name##_span)(const struct ps_update *update, char *values, size_t state_offset,              \
	                               const char *gradient, const char *addend, size_t bytes)                         \
	{                                                                                                              \
		const struct ps_update held = *update;                                                                 \
		if (bytes >= STREAM_MIN_BYTES)                                                                         \
			TYPED(apply)(formula, &held, values, state_offset, gradient, addend, bytes, true);             \
		else                                                                                                   \
			TYPED(apply)(formula, &held, values, state_offset, gradient, addend, bytes, false);            \
	}                                                                                                              \
	KERNEL void TYPED(name##_rows)(const struct ps_update *update, char *const *rows, size_t count,                \
	                               const char *gradients, size_t bytes)                                            \
	{                                                                                                              \
		const struct ps_update held = *update;                                                                 \
		for (size_t i = 0; i < count; i++)                                                                     \
			TYPED(apply)(formula, &held, rows[i], bytes, gradients + i * bytes, NULL, bytes, false);       \
	}
#define LIST_FORMULA(name, formula) .span[formula] = TYPED(name##_span), .rows[formula] = TYPED(name##_rows)

DEFINE_FORMULA(add, PS_FORMULA_ADD)
DEFINE_FORMULA(assign, PS_FORMULA_ASSIGN)
#ifdef SCALARS
DEFINE_FORMULA(sgd, PS_FORMULA_SGD)
DEFINE_FORMULA(momentum, PS_FORMULA_MOMENTUM)
DEFINE_FORMULA(adagrad, PS_FORMULA_ADAGRAD)
DEFINE_FORMULA(rowwise, PS_FORMULA_ROWWISE)
DEFINE_FORMULA(adam, PS_FORMULA_ADAM)
DEFINE_FORMULA(ftrl, PS_FORMULA_FTRL)
#endif

static const struct ps_typed_kernels TYPED(kernels) = {
        .widen = TYPED(copy),
        .narrow = TYPED(copy),
        .reduce = TYPED(reduce),
        .divide = TYPED(divide),
        .sum = TYPED(sum),
        LIST_FORMULA(add, PS_FORMULA_ADD),
        LIST_FORMULA(assign, PS_FORMULA_ASSIGN),
#ifdef SCALARS
        LIST_FORMULA(sgd, PS_FORMULA_SGD),
        LIST_FORMULA(momentum, PS_FORMULA_MOMENTUM),
        LIST_FORMULA(adagrad, PS_FORMULA_ADAGRAD),
        LIST_FORMULA(rowwise, PS_FORMULA_ROWWISE),
        LIST_FORMULA(adam, PS_FORMULA_ADAM),
        LIST_FORMULA(ftrl, PS_FORMULA_FTRL),
#endif
};

#undef DEFINE_FORMULA
#undef LIST_FORMULA
#undef TYPED
#undef ELEMENT
#undef VECTOR
#undef SCALARS
#undef WRAPPING
