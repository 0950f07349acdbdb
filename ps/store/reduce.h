/* Element-wise kernels, vectorised for the CPU at hand. Any pointer may be unaligned. */
#ifndef PS_REDUCE_H
#define PS_REDUCE_H

#include <tillite/ps_collective.h>

/* "Wide" arrays hold ps_state_type(type); the others hold @type. */

void ps_widen(void *wide, const void *from, size_t count, enum til_ps_type type);
void ps_narrow(void *to, const void *wide, size_t count, enum til_ps_type type);
/* wide[i] = reduction(wide[i], from[i]). A mean sums here, and ps_divide() ends it. Integers wrap. The reduction
 * must be one that the type has. */
void ps_reduce(void *wide, const void *from, size_t count, enum til_ps_type type, enum til_ps_reduction reduction);
void ps_divide(void *wide, size_t count, enum til_ps_type type, uint32_t divisor);

/* The reduction of several arrays, in their order, and then a division. */
struct ps_reduction {
	enum til_ps_type type;
	enum til_ps_reduction reduction;
	uint32_t divisor;
};

/* The result goes to @result and, unless it is NULL, @copy. Either may be one of the @sources. */
void ps_reduce_all(const struct ps_reduction *how, void *result, void *copy, const char *const *sources,
                   unsigned source_count, size_t count);

/* The index of the first NaN or infinity, or @count. */
size_t ps_find_non_finite(const void *values, size_t count, enum til_ps_type type);

#endif
