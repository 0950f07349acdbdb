/* Values that are stored in 16 bits. */
#include "store/kernels/kernels.h"
#include "store/reduce.h"
#include "tables.h"

#include <math.h>

static const enum til_ps_type narrow_types[] = {TIL_PS_BFLOAT16, TIL_PS_FLOAT16};

static float nearest(float value, enum til_ps_type type)
{
	uint16_t narrow;

	ps_narrow(&narrow, &value, 1, type);
	ps_widen(&value, &narrow, 1, type);
	return value;
}

static void round_randomly(const struct ps_kernels *kernels, float *values, size_t count, enum til_ps_type type)
{
	char *row = malloc(count * sizeof(uint16_t));

	kernels->of[type]->round_rows(&row, (char *)values, &(uint32_t){77}, 1, count * sizeof(float), 0);
	kernels->of[type]->widen_rows((char *)values, &row, 1, count * sizeof(float), 0);
	free(row);
}

static void expect_fair_rounding(float value, enum til_ps_type type)
{
	enum {
		COUNT = 40001
	};
	static float rounded[COUNT], first[COUNT];
	int exponent = type == TIL_PS_BFLOAT16 ? ilogbf(value) - 7 : (ilogbf(value) > -14 ? ilogbf(value) : -14) - 10;
	double spacing = ldexp(1, exponent), sum = 0;

	for (unsigned set = 0; ps_kernels_supported(set); set++) {
		for (int i = 0; i < COUNT; i++)
			rounded[i] = value;
		round_randomly(ps_kernels_supported(set), rounded, COUNT, type);
		if (!set)
			memcpy(first, rounded, sizeof(first));
		cr_assert(!memcmp(rounded, first, sizeof(first)), "%s differs", ps_kernels_supported(set)->name);
	}
	for (int i = 0; i < COUNT; i++) {
		if (nearest(rounded[i], type) != rounded[i] || fabs((double)rounded[i] - value) >= spacing)
			cr_assert_fail("%a became %a", value, rounded[i]);
		sum += rounded[i];
	}
	cr_expect_leq(fabs(sum / COUNT - value), spacing / 100, "%a became %a on average", value, sum / COUNT);
}

Test(storage, a_value_goes_to_one_of_its_neighbours_without_bias_in_every_instruction_set)
{
	static const float values[] = {1, 1.0001f, -0.3f, 1.9999f, 777.77f, 6.1e-5f, -1e-6f, 1e-8f};

	for (int t = 0; t < 2; t++) {
		float special[] = {0, INFINITY, -INFINITY, NAN};

		for (size_t i = 0; i < sizeof(values) / sizeof(values[0]); i++)
			expect_fair_rounding(values[i], narrow_types[t]);
		round_randomly(ps_kernels, special, 4, narrow_types[t]);
		cr_expect(special[0] == 0 && special[1] == INFINITY && special[2] == -INFINITY && isnan(special[3]));
	}
}

enum {
	LENGTH = 301
};

/* Row 9 after @steps pushes of the same gradient, as float32. */
static void train(struct til_ps_table_options options, int steps, float gradient, float *row)
{
	struct ps_store *store = store_of((options.row_length = LENGTH, options));
	char pushed[sizeof(float) * LENGTH], read[sizeof(pushed)] = {0}, pulled[sizeof(pushed)] = {0};
	struct ps_update update;
	uint64_t id = 9;

	for (int i = 0; i < LENGTH; i++)
		row[i] = gradient;
	ps_narrow(pushed, row, LENGTH, options.type);
	for (int step = 0; step < steps; step++) {
		ps_store_begin_update(store, 1, &update);
		if (ps_sparse_update(store, &update, &id, 1, pushed, false))
			cr_assert_fail("%s", til_last_error());
	}
	ps_sparse_read(store, &id, 1, read);
	expect_ok(ps_sparse_pull(store, &id, 1, pulled));
	cr_expect_arr_eq(read, pulled, sizeof(read));
	ps_widen(row, pulled, LENGTH, options.type);
	ps_store_destroy(store);
}

static double mean_of(const float *row)
{
	double sum = 0;

	for (int i = 0; i < LENGTH; i++)
		sum += row[i];
	return sum / LENGTH;
}

Test(storage, updates_too_small_for_the_type_add_up_and_depend_on_the_seed_alone)
{
	for (enum til_ps_storage storage = TIL_PS_STORE_BFLOAT16; storage <= TIL_PS_STORE_FLOAT16; storage++) {
		struct til_ps_table_options options = {.storage = storage, .initial_mean = 1};
		float rows[3][LENGTH];

		for (int i = 0; i < 3; i++, options.seed = i / 2)
			train(options, 2000, 1e-4f, rows[i]);
		cr_expect_float_eq(mean_of(rows[0]), 1.2, 0.01);
		cr_expect_arr_eq(rows[0], rows[1], sizeof(rows[0]));
		cr_expect_arr_neq(rows[0], rows[2], sizeof(rows[0]));
	}
}

Test(storage, every_rule_and_type_stays_near_full_storage)
{
	static const enum til_ps_type types[] = {TIL_PS_FLOAT32, TIL_PS_FLOAT16, TIL_PS_BFLOAT16};

	for (int mix = 0; mix < RULE_CASES * 3 * 2; mix++) {
		struct til_ps_table_options options = {.optimizer = rule_case(mix / 6),
		                                       .type = types[mix % 3],
		                                       .initializer = TIL_PS_UNIFORM,
		                                       .initial_scale = 1,
		                                       .expire_after = mix % 2};
		float full[LENGTH], narrow[LENGTH];

		for (int steps = 0; steps <= 3; steps += 3) {
			options.storage = TIL_PS_STORE_FULL;
			train(options, steps, 0.25f, full);
			options.storage = mix % 6 < 3 ? TIL_PS_STORE_BFLOAT16 : TIL_PS_STORE_FLOAT16;
			train(options, steps, 0.25f, narrow);
			for (int i = 0; i < LENGTH; i++)
				if (fabsf(narrow[i] - full[i]) > 0.03f)
					cr_assert_fail("mix %d, place %d: %g, not %g", mix, i, narrow[i], full[i]);
		}
	}
}

Test(storage, rows_that_are_pushed_together_end_as_if_pushed_one_by_one)
{
	enum {
		ROWS = 700,
		MOST = 37
	};
	static const enum til_ps_type types[] = {TIL_PS_FLOAT32, TIL_PS_FLOAT16, TIL_PS_BFLOAT16};
	static float wide[ROWS * MOST];
	static char gradients[sizeof(wide)], rows[2][sizeof(wide)];
	uint64_t ids[ROWS], seed = 1;

	for (int i = 0; i < ROWS * MOST; i++)
		wide[i] = (float)(next_random(&seed) % 1000) / 999;
	for (int mix = 0; mix < RULE_CASES * 9; mix++) {
		struct til_ps_table_options options = {.row_length = mix % 2 ? MOST : 3,
		                                       .type = types[mix % 3],
		                                       .storage = (enum til_ps_storage)(mix / 3 % 3),
		                                       .optimizer = rule_case(mix / 9),
		                                       .admit_after = 2,
		                                       .expire_after = 9};
		struct ps_store *together = store_of(options), *apart = store_of(options);
		size_t bytes = options.row_length * ps_type_size(options.type);
		struct ps_update update;
		int status = 0;

		ps_narrow(gradients, wide, ROWS * MOST, options.type);
		for (uint64_t step = 0; step < 3; step++) {
			/* Some ids come only once, so the admitted ones have gaps between them. */
			for (uint64_t i = 0; i < ROWS; i++)
				ids[i] = i % 97 < 3 ? i + step * ROWS : i;
			ps_store_begin_update(together, 1, &update);
			status |= ps_sparse_update(together, &update, ids, ROWS, gradients, false);
			ps_store_begin_update(apart, 1, &update);
			for (size_t i = 0; i < ROWS; i++)
				status |= ps_sparse_update(apart, &update, &ids[i], 1, gradients + i * bytes, false);
		}
		ps_sparse_read(together, ids, ROWS, rows[0]);
		for (size_t i = 0; i < ROWS; i++)
			ps_sparse_read(apart, &ids[i], 1, rows[1] + i * bytes);
		cr_expect(!status && !memcmp(rows[0], rows[1], ROWS * bytes), "mix %d", mix);
		ps_store_destroy(together);
		ps_store_destroy(apart);
	}
}

Test(storage, a_pull_of_an_odd_number_of_16_bit_values_writes_no_further_in_any_instruction_set)
{
	for (unsigned set = 0; ps_kernels_supported(set); set++) {
		ps_kernels = ps_kernels_supported(set);

		struct ps_store *store = store_of((struct til_ps_table_options){
		        .row_length = 3, .type = TIL_PS_FLOAT16, .storage = TIL_PS_STORE_FLOAT16, .initial_mean = 1});
		const uint16_t one = 0x3c00, untouched = 0x5555, expected[] = {one, one, one, untouched};
		uint16_t pulled[] = {0, 0, 0, untouched};

		expect_ok(ps_sparse_pull(store, &(uint64_t){9}, 1, pulled));
		cr_expect_arr_eq(pulled, expected, sizeof(expected), "with %s", ps_kernels->name);
		ps_store_destroy(store);
	}
}

Test(storage, a_row_of_64_with_rowwise_adagrad_takes_under_170_bytes)
{
	struct ps_store *store = store_of(
	        (struct til_ps_table_options){.row_length = 64,
	                                      .storage = TIL_PS_STORE_BFLOAT16,
	                                      .optimizer = til_ps_optimizer_defaults(TIL_PS_ROWWISE_ADAGRAD, 1)});
	float row[64];

	for (uint64_t id = 0; id < 10000; id++)
		if (ps_sparse_pull(store, &id, 1, row))
			cr_assert_fail("%s", til_last_error());
	cr_expect_lt(ps_store_usage(store).bytes, 10000 * 170);
	ps_store_destroy(store);
}
