#include "reduce.h"

#include "kernels/kernels.h"

#include <string.h>

/* A buffer of this size stays in the first-level cache. */
#define BLOCK_BYTES_OF_SUMS 4096

/* The types and reductions that only collectives have get plain loops, which the compiler vectorises. */
#define EACH_ELEMENT(type, formula)                                                                                    \
	for (size_t i = 0; i < count; i++) {                                                                           \
		type a, b;                                                                                             \
		memcpy(&a, (const char *)wide + i * sizeof(a), sizeof(a));                                             \
		memcpy(&b, (const char *)from + i * sizeof(b), sizeof(b));                                             \
		a = (type)(formula);                                                                                   \
		memcpy((char *)wide + i * sizeof(a), &a, sizeof(a));                                                   \
	}

#define DEFINE_SMALL_INTEGER(name, type)                                                                               \
	static void name(void *wide, const void *from, size_t count, enum til_ps_reduction reduction)                  \
	{                                                                                                              \
		if (reduction == TIL_PS_REDUCE_MIN)                                                                    \
			EACH_ELEMENT(type, b < a ? b : a)                                                              \
		else if (reduction == TIL_PS_REDUCE_MAX)                                                               \
			EACH_ELEMENT(type, b > a ? b : a)                                                              \
		else if (reduction == TIL_PS_REDUCE_PRODUCT)                                                           \
			EACH_ELEMENT(type, (a) * (b))                                                                  \
		else                                                                                                   \
			EACH_ELEMENT(type, a + b)                                                                      \
	}

DEFINE_SMALL_INTEGER(reduce_int8, int8_t)
DEFINE_SMALL_INTEGER(reduce_uint8, uint8_t)
DEFINE_SMALL_INTEGER(reduce_int16, int16_t)

static void reduce_bits(void *wide, const void *from, size_t count, enum til_ps_reduction reduction)
{
	if (reduction == TIL_PS_REDUCE_BAND)
		EACH_ELEMENT(uint8_t, (a) & (b))
	else if (reduction == TIL_PS_REDUCE_BOR)
		EACH_ELEMENT(uint8_t, a | b)
	else
		EACH_ELEMENT(uint8_t, a ^ b)
}

static void multiply(void *wide, const void *from, size_t count, enum til_ps_type type)
{
	if (type == TIL_PS_FLOAT32)
		EACH_ELEMENT(float, (a) * (b))
	else if (type == TIL_PS_FLOAT64)
		EACH_ELEMENT(double, (a) * (b))
	else if (type == TIL_PS_INT32)
		EACH_ELEMENT(uint32_t, (a) * (b))
	else
		EACH_ELEMENT(uint64_t, (a) * (b))
}

static void multiply_halves(char *wide, const char *from, size_t count, enum til_ps_type type)
{
	float block[BLOCK_BYTES_OF_SUMS / sizeof(float)];

	for (size_t at = 0, taken; at < count; at += taken) {
		taken = til_min(count - at, sizeof(block) / sizeof(*block));
		ps_widen(block, from + at * ps_type_size(type), taken, type);
		multiply(wide + at * sizeof(float), block, taken, TIL_PS_FLOAT32);
	}
}

__attribute__((noinline)) static void reduce_plainly(void *wide, const void *from, size_t count, enum til_ps_type type,
                                                     enum til_ps_reduction reduction)
{
	bool is_and = reduction == TIL_PS_REDUCE_MIN || reduction == TIL_PS_REDUCE_PRODUCT;

	if (reduction >= TIL_PS_REDUCE_BAND)
		reduce_bits(wide, from, count * ps_type_size(type), reduction);
	else if (type == TIL_PS_BOOL)
		reduce_bits(wide, from, count, is_and ? TIL_PS_REDUCE_BAND : TIL_PS_REDUCE_BOR);
	else if (type == TIL_PS_INT8)
		reduce_int8(wide, from, count, reduction);
	else if (type == TIL_PS_UINT8)
		reduce_uint8(wide, from, count, reduction);
	else if (type == TIL_PS_INT16)
		reduce_int16(wide, from, count, reduction);
	else if (ps_state_type(type) != type)
		multiply_halves(wide, from, count, type);
	else
		multiply(wide, from, count, type);
}

static bool has_kernels(enum til_ps_type type)
{
	return type <= TIL_PS_INT64;
}

void ps_widen(void *wide, const void *from, size_t count, enum til_ps_type type)
{
	if (has_kernels(type))
		ps_kernels->of[type]->widen(wide, from, count);
	else if (count)
		memmove(wide, from, count * ps_type_size(type));
}

void ps_narrow(void *to, const void *wide, size_t count, enum til_ps_type type)
{
	if (has_kernels(type))
		ps_kernels->of[type]->narrow(to, wide, count);
	else if (count)
		memmove(to, wide, count * ps_type_size(type));
}

void ps_reduce(void *wide, const void *from, size_t count, enum til_ps_type type, enum til_ps_reduction reduction)
{
	if (has_kernels(type) && reduction <= TIL_PS_REDUCE_MAX)
		ps_kernels->of[type]->reduce(wide, from, count, reduction);
	else
		reduce_plainly(wide, from, count, type, reduction);
}

void ps_divide(void *wide, size_t count, enum til_ps_type type, uint32_t divisor)
{
	const void *from = wide;

	if (has_kernels(type))
		ps_kernels->of[ps_state_type(type)]->divide(wide, count, divisor);
	else if (type == TIL_PS_INT8)
		EACH_ELEMENT(int8_t, b / (int)divisor)
	else if (type == TIL_PS_INT16)
		EACH_ELEMENT(int16_t, b / (int)divisor)
	else
		EACH_ELEMENT(uint8_t, b / divisor)
}

static void reduce_in_blocks(const struct ps_reduction *how, char *result, char *copy, const char *const *sources,
                             unsigned source_count, size_t count)
{
	_Alignas(64) char block[BLOCK_BYTES_OF_SUMS];
	size_t size = ps_type_size(how->type);

	for (size_t at = 0, taken; at < count; at += taken) {
		taken = til_min(count - at, sizeof(block) / ps_type_size(ps_state_type(how->type)));
		ps_widen(block, sources[0] + at * size, taken, how->type);
		for (unsigned source = 1; source < source_count; source++)
			ps_reduce(block, sources[source] + at * size, taken, how->type, how->reduction);
		if (how->divisor > 1)
			ps_divide(block, taken, how->type, how->divisor);
		ps_narrow(result + at * size, block, taken, how->type);
		if (copy)
			memcpy(copy + at * size, result + at * size, taken * size);
	}
}

void ps_reduce_all(const struct ps_reduction *how, void *result, void *copy, const char *const *sources,
                   unsigned source_count, size_t count)
{
	if (source_count > 1 && how->reduction <= TIL_PS_REDUCE_MEAN && has_kernels(how->type) &&
	    ps_kernels->of[how->type]->sum)
		ps_kernels->of[how->type]->sum(result, copy, sources, source_count, count, how->divisor);
	else
		reduce_in_blocks(how, result, copy, sources, source_count, count);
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
