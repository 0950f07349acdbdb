#include "reduce.h"

#include "kernels/kernels.h"

#include <string.h>

void ps_widen(void *wide, const void *from, size_t count, enum til_ps_type type)
{
	ps_kernels->of[type]->widen(wide, from, count);
}

void ps_narrow(void *to, const void *wide, size_t count, enum til_ps_type type)
{
	ps_kernels->of[type]->narrow(to, wide, count);
}

void ps_reduce(void *wide, const void *from, size_t count, enum til_ps_type type, enum til_ps_reduction reduction)
{
	ps_kernels->of[type]->reduce(wide, from, count, reduction);
}

void ps_divide(void *wide, size_t count, enum til_ps_type type, uint32_t divisor)
{
	ps_kernels->of[ps_state_type(type)]->divide(wide, count, divisor);
}

/* Only an exponent of all ones carries into the sign bit when one is added. These masks cover 64 bits of values. */
static const struct float_masks {
	uint64_t exponents;
	uint64_t ones;
	uint64_t signs;
} float_masks[] = {
        [TIL_PS_FLOAT32] = {0x7f8000007f800000, 0x0080000000800000, 0x8000000080000000},
        [TIL_PS_FLOAT64] = {0x7ff0000000000000, 0x0010000000000000, 0x8000000000000000},
        [TIL_PS_FLOAT16] = {0x7c007c007c007c00, 0x0400040004000400, 0x8000800080008000},
        [TIL_PS_BFLOAT16] = {0x7f807f807f807f80, 0x0080008000800080, 0x8000800080008000},
};

size_t ps_find_non_finite(const void *values, size_t count, enum til_ps_type type)
{
	enum {
		BLOCK_BYTES = 16384
	};

	if (type == TIL_PS_INT32 || type == TIL_PS_INT64)
		return count;

	const struct float_masks *masks = &float_masks[type];
	const char *bytes = values;
	size_t size = ps_type_size(type), whole_words = count * size & ~(size_t)3, at = 0;

	while (at < whole_words) {
		size_t block = whole_words - at < BLOCK_BYTES ? whole_words - at : BLOCK_BYTES;

		if (ps_kernels->any_carry(bytes + at, block, masks->exponents, masks->ones, masks->signs))
			break;
		at += block;
	}
	for (; at < count * size; at += size) {
		uint64_t bits = 0;

		memcpy(&bits, bytes + at, size);
		if (((bits & masks->exponents) + masks->ones) & masks->signs)
			return at / size;
	}
	return count;
}
