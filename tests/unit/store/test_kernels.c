/* Every instruction set that this CPU runs, against scalar arithmetic. */
#include "store/index.h"
#include "store/kernels/kernels.h"
#include "store/reduce.h"
#include "tables.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#define EACH_SET for (unsigned set = 0; ps_kernels_supported(set) && (ps_kernels = ps_kernels_supported(set)); set++)

static double half_value(uint16_t bits, enum til_ps_type type)
{
	int fraction_bits = type == TIL_PS_FLOAT16 ? 10 : 7, bias = type == TIL_PS_FLOAT16 ? 15 : 127;
	int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
	double size = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
	              : exponent               ? ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits)
	                                       : ldexp(fraction, 1 - bias - fraction_bits);

	return bits & 0x8000 ? -size : size;
}

static double element(const void *values, size_t index, enum til_ps_type type)
{
	union {
		float float32;
		double float64;
		uint16_t half;
	} value;

	memcpy(&value, (const char *)values + index * ps_type_size(type), ps_type_size(type));
	return type == TIL_PS_FLOAT32   ? value.float32
	       : type == TIL_PS_FLOAT64 ? value.float64
	                                : half_value(value.half, type);
}

static int64_t integer(const void *values, size_t index, enum til_ps_type type)
{
	int32_t narrow;
	int64_t wide;

	if (type == TIL_PS_INT32)
		return *(int32_t *)memcpy(&narrow, (const char *)values + 4 * index, 4);
	return *(int64_t *)memcpy(&wide, (const char *)values + 8 * index, 8);
}

static uint16_t narrowed(float value, enum til_ps_type type)
{
	uint16_t bits;

	ps_narrow(&bits, &value, 1, type);
	return bits;
}

static bool converts_exactly(uint16_t bits, enum til_ps_type type)
{
	float wide, next = (float)half_value((uint16_t)(bits + 1), type);

	ps_widen(&wide, &bits, 1, type);
	if (isnan(half_value(bits, type)))
		return isnan(wide) && isnan(half_value(narrowed(wide, type), type));
	if (wide != half_value(bits, type) || narrowed(wide, type) != bits)
		return false;
	if (isinf(wide))
		return true;

	double gap = isinf(next) ? wide - half_value(bits - 1, type) : (double)next - wide;
	float middle = (float)(wide + gap / 2);

	return narrowed(nextafterf(middle, wide), type) == bits &&
	       narrowed(nextafterf(middle, next), type) == bits + 1 && narrowed(middle, type) == bits + (bits & 1);
}

Test(kernels, every_16_bit_float_widens_exactly_and_narrows_to_the_nearest_even)
{
	EACH_SET
	{
		for (enum til_ps_type type = TIL_PS_FLOAT16; type <= TIL_PS_BFLOAT16; type++) {
			for (uint32_t bits = 0; bits <= UINT16_MAX; bits++)
				if (!converts_exactly((uint16_t)bits, type))
					cr_assert_fail("%s: %s %#x", ps_kernels->name, til_ps_type_name(type), bits);

			float low_nan;

			memcpy(&low_nan, &(uint32_t){0x7f800001}, sizeof(low_nan));
			cr_expect(isnan(half_value(narrowed(low_nan, type), type)), "a NaN stays one");
		}
		cr_expect_eq(narrowed(1e30f, TIL_PS_FLOAT16), 0x7c00, "too large becomes infinity");
	}
}

/* @bytes that end @slack before a page that faults, since the sanitizers do not see masked loads and stores. */
static char *before_guard(char *pages, size_t bytes, size_t slack)
{
	return pages + sysconf(_SC_PAGESIZE) - bytes - slack;
}

static char *guarded_page(void)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	cr_assert(pages != MAP_FAILED && !mprotect(pages + page, page, PROT_NONE));
	return pages;
}

static bool reduced_rightly(const void *before, const void *from, const void *after, size_t i, enum til_ps_type type,
                            enum til_ps_reduction reduction)
{
	enum til_ps_type state = ps_state_type(type);

	if (type >= TIL_PS_INT32) {
		int64_t left = integer(before, i, type), right = integer(from, i, type);
		uint64_t sum = (uint64_t)left + (uint64_t)right;

		return integer(after, i, type) == (reduction == TIL_PS_REDUCE_MIN   ? (left < right ? left : right)
		                                   : reduction == TIL_PS_REDUCE_MAX ? (left > right ? left : right)
		                                   : type == TIL_PS_INT32           ? (int32_t)sum
		                                                                    : (int64_t)sum);
	}

	double left = element(before, i, state), right = element(from, i, type);

	return element(after, i, state) == (reduction == TIL_PS_REDUCE_MIN   ? fmin(left, right)
	                                    : reduction == TIL_PS_REDUCE_MAX ? fmax(left, right)
	                                    : state == TIL_PS_FLOAT32        ? (float)(left + right)
	                                                                     : left + right);
}

Test(kernels, reductions_match_scalar_arithmetic_at_every_length_and_stay_in_bounds)
{
	char *wide_page = guarded_page(), *from_page = guarded_page(), before[70 * 8];
	uint64_t seed = 1;

	EACH_SET
	for (enum til_ps_type type = 0; type <= TIL_PS_INT64; type++) {
		for (size_t trial = 0; trial < 70 * 8; trial++) {
			enum til_ps_reduction reduction = trial % 4;
			size_t count = trial / 8, slack = trial / 4 % 2 * 3;
			size_t bytes = count * ps_type_size(ps_state_type(type));
			char *wide = before_guard(wide_page, bytes, slack);
			char *from = before_guard(from_page, count * ps_type_size(type), slack);

			fill_random(before, count, ps_state_type(type), &seed);
			fill_random(from, count, type, &seed);
			ps_reduce(memcpy(wide, before, bytes), from, count, type, reduction);
			for (size_t i = 0; i < count; i++)
				if (!reduced_rightly(before, from, wide, i, type, reduction))
					cr_assert_fail("%s: %s, reduction %d, element %zu of %zu", ps_kernels->name,
					               til_ps_type_name(type), reduction, i, count);
			memcpy(before, from, count * ps_type_size(type));
			ps_widen(wide, from, count, type);
			ps_narrow(memset(from, 0, count * ps_type_size(type)), wide, count, type);
			if (memcmp(from, before, count * ps_type_size(type)))
				cr_assert_fail("%s: %zu of %s do not come back", ps_kernels->name, count,
				               til_ps_type_name(type));
		}
	}
}

Test(kernels, a_nan_wins_a_minimum_or_maximum_from_either_side)
{
	EACH_SET
	for (enum til_ps_reduction reduction = TIL_PS_REDUCE_MIN; reduction <= TIL_PS_REDUCE_MAX; reduction++) {
		float held[] = {NAN, 1}, from[] = {1, NAN};

		ps_reduce(held, from, 2, TIL_PS_FLOAT32, reduction);
		cr_expect(isnan(held[0]) && isnan(held[1]), "%s", ps_kernels->name);
	}
}

Test(kernels, a_mean_divides_and_integers_round_toward_zero)
{
	EACH_SET
	{
		float reals[] = {1, -7, 9};
		int32_t narrow[] = {7, -7, INT32_MIN};
		int64_t wide[] = {INT64_MAX, -8, 5};

		ps_divide(reals, 2, TIL_PS_FLOAT16, 3);
		ps_divide(narrow, 3, TIL_PS_INT32, 2);
		ps_divide(wide, 2, TIL_PS_INT64, 3);
		cr_expect(reals[0] == 1.0f / 3 && reals[1] == -7.0f / 3 && reals[2] == 9);
		cr_expect(narrow[0] == 3 && narrow[1] == -3 && narrow[2] == INT32_MIN / 2);
		cr_expect(wide[0] == INT64_MAX / 3 && wide[1] == -2 && wide[2] == 5);
	}
}

Test(kernels, the_first_non_finite_value_is_found_wherever_it_is)
{
	enum {
		COUNT = 20001
	};
	static const size_t places[] = {0, 1, 15, 16, 4095, 4096, 8191, 8192, COUNT - 2, COUNT - 1};
	static const uint64_t largest[] = {0x7f7fffff, 0x7fefffffffffffff, 0x7bff, 0x7f7f};
	static char memory[COUNT * 8 + 1];
	char *values = memory + 1;

	EACH_SET
	for (enum til_ps_type type = 0; type <= TIL_PS_BFLOAT16; type++) {
		size_t size = ps_type_size(type);

		for (size_t i = 0; i < COUNT; i++)
			memcpy(values + i * size, &(uint64_t){largest[type] | (uint64_t)(i & 1) << (8 * size - 1)},
			       size);
		cr_expect_eq(ps_find_non_finite(values, COUNT, type), COUNT, "the largest numbers are finite");
		for (size_t i = sizeof(places) / sizeof(places[0]); i--;) {
			memcpy(values + places[i] * size, &(uint64_t){i % 2 ? largest[type] + 1 : UINT64_MAX}, size);
			cr_expect_eq(ps_find_non_finite(values, COUNT, type), places[i], "%s, %s", ps_kernels->name,
			             til_ps_type_name(type));
			cr_expect_eq(ps_find_non_finite(values, places[i], type), places[i],
			             "nothing past the count is read");
		}
	}
}

Test(kernels, random_draws_have_their_distribution_and_the_same_bits_in_every_set)
{
	enum {
		COUNT = 200003
	};
	static float draws[COUNT], portable[COUNT];

	for (int normal = 0; normal < 2; normal++) {
		double sum = 0, squares = 0, fourths = 0, neighbours = 0;

		ps_kernels_portable.draw(portable, 12345, 0, COUNT, normal);
		EACH_SET
		{
			ps_kernels->draw(draws, 12345, 0, 7, normal);
			ps_kernels->draw(draws + 7, 12345, 7, COUNT - 7, normal);
			cr_expect(!memcmp(draws, portable, sizeof(draws)), "%s differs", ps_kernels->name);
		}
		for (size_t i = 0; i < COUNT; i++) {
			sum += draws[i];
			squares += pow(draws[i], 2);
			fourths += pow(draws[i], 4);
			neighbours += (double)draws[i] * draws[(i + 1) % COUNT];
		}
		cr_expect_float_eq(sum / COUNT, 0, 0.01);
		cr_expect_float_eq(squares / COUNT, normal ? 1 : 1.0 / 3, 0.01);
		cr_expect_float_eq(fourths / COUNT, normal ? 3 : 1.0 / 5, normal ? 0.08 : 0.005);
		cr_expect_float_eq(neighbours / COUNT, 0, 0.01);
	}
}

Test(kernels, lookups_agree_with_the_scalar_index_even_past_stale_slots)
{
	enum {
		COUNT = 251
	};
	uint64_t ids[COUNT], seed = 8;
	struct ps_index index;

	fill_random(ids, COUNT, TIL_PS_INT64, &seed);
	ids[COUNT - 1] = 0;
	cr_assert(ps_index_init(&index, COUNT, -1));
	for (uint32_t i = 0; i < COUNT - 20 && ps_index_reserve(&index); i++)
		ps_index_insert(&index, ids[i], i);
	for (uint32_t i = 0; i < COUNT - 20; i += 5)
		ps_index_remove(&index, ids[i]);
	EACH_SET
	{
		uint32_t numbers[256];
		char *buckets[COUNT];
		uint8_t missed[COUNT];

		ps_kernels->choose_buckets(numbers, (char *)ids, COUNT, index.mask, index.bucket_count);
		ps_array_locate(&index.buckets, numbers, COUNT, buckets);

		size_t miss_count = ps_kernels->search_buckets(numbers, buckets, (char *)ids, COUNT, missed), seen = 0;

		for (size_t i = 0; i < COUNT; i++) {
			cr_assert_eq(buckets[i], (char *)ps_index_bucket(&index, ids[i]), "%s", ps_kernels->name);
			cr_assert_eq(numbers[i], ps_bucket_find((struct ps_bucket *)buckets[i], ids[i]), "%s",
			             ps_kernels->name);
			cr_assert(numbers[i] != PS_NO_ROW || missed[seen++] == i);
		}
		cr_expect_eq(miss_count, seen);
	}
	ps_index_free(&index);
}
