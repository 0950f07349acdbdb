/* The optimizers against a scalar reference, and the dense store. */
#include "store/kernels/kernels.h"
#include "store/reduce.h"
#include "tables.h"

#include <errno.h>
#include <math.h>

enum {
	ROW = 37,
	ROWS = 61,
	LENGTH = ROW * ROWS,
	STEPS = 12,
	WORKERS = 3
};

struct reference {
	double p[LENGTH];
	double first[LENGTH];
	double second[LENGTH];
};

static void ftrl(const struct til_ps_optimizer *o, double g, double *p, double *z, double *squares)
{
	double n = o->initial_accumulator + *squares;

	*z += g - (sqrt(n + g * g) - sqrt(n)) / o->learning_rate * *p;
	*squares += g * g;
	*p = fabs(*z) <= o->l1
	             ? 0
	             : -(*z - copysign(o->l1, *z)) / ((o->beta1 + sqrt(n + g * g)) / o->learning_rate + o->l2);
}

static void adam(const struct til_ps_optimizer *o, int step, double g, double *p, double *m, double *v)
{
	*m = o->beta1 * *m + (1 - o->beta1) * g;
	*v = o->beta2 * *v + (1 - o->beta2) * g * g;
	*p -= o->learning_rate / (1 - pow(o->beta1, step)) * *m / (sqrt(*v / (1 - pow(o->beta2, step))) + o->epsilon);
}

static void reference_row(const struct til_ps_optimizer *o, int step, const double *sum, double *p, double *first,
                          double *second)
{
	double g[ROW], mean_square = 0, rate = o->learning_rate / (1 + (step - 1) * o->learning_rate_decay);

	for (int i = 0; i < ROW; i++) {
		g[i] = sum[i] / WORKERS +
		       (o->rule >= TIL_PS_SGD && o->rule != TIL_PS_ADAMW ? o->weight_decay * p[i] : 0);
		mean_square += g[i] * g[i] / ROW;
	}
	for (int i = 0; i < ROW; i++) {
		if (o->rule <= TIL_PS_MEAN) {
			p[i] = g[i] + (o->rule == TIL_PS_SUM ? p[i] : 0);
		} else if (o->rule == TIL_PS_SGD) {
			first[i] = step == 1 ? g[i] : o->momentum * first[i] + (1 - o->dampening) * g[i];
			p[i] -= o->learning_rate * (o->nesterov ? g[i] + o->momentum * first[i] : first[i]);
		} else if (o->rule <= TIL_PS_ROWWISE_ADAGRAD) {
			first[i] += o->rule == TIL_PS_ADAGRAD ? g[i] * g[i] : mean_square;
			p[i] -= rate * g[i] / (sqrt(o->initial_accumulator + first[i]) + o->epsilon);
		} else if (o->rule == TIL_PS_FTRL) {
			ftrl(o, g[i], &p[i], &first[i], &second[i]);
		} else {
			p[i] *= o->rule == TIL_PS_ADAMW ? 1 - o->learning_rate * o->weight_decay : 1;
			adam(o, step, g[i], &p[i], &first[i], &second[i]);
		}
	}
}

static double wide_at(const void *wide, size_t index, enum til_ps_type type)
{
	return type == TIL_PS_FLOAT64 ? ((const double *)wide)[index] : ((const float *)wide)[index];
}

/* Cut at random, from unaligned memory, and with the gradient in one part or two. */
static void push_in_pieces(struct ps_store *store, const struct ps_table_spec *spec, const void *pushed,
                           const void *wide, const void *sum, uint64_t *cuts)
{
	static char odd[LENGTH * 8 + 8];
	size_t size = ps_type_size(spec->options.type), state_size = ps_type_size(ps_state_type(spec->options.type));
	size_t unit = spec->options.optimizer.rule == TIL_PS_ROWWISE_ADAGRAD ? ROW : 1;
	struct ps_update update;

	ps_store_begin_update(store, WORKERS, &update);
	for (size_t at = 0, count; at < LENGTH; at += count) {
		count = next_random(cuts) % ((LENGTH - at) / unit + 1) * unit;
		if (next_random(cuts) % 3)
			ps_dense_update(store, &update, at, count,
			                memcpy(odd + at % 8, (const char *)pushed + at * size, count * size),
			                (const char *)wide + at * state_size);
		else
			ps_dense_update(store, &update, at, count, NULL, (const char *)sum + at * state_size);
	}
}

static struct ps_store *train_beside_reference(enum til_ps_type type, int rule, uint64_t cuts)
{
	static struct reference reference;
	static double pushed[LENGTH], wide[LENGTH], sum[LENGTH], exact[LENGTH];
	struct til_ps_optimizer optimizer = rule_case(rule);
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.length = LENGTH,
	                                                                  .row_length = ROW,
	                                                                  .type = type,
	                                                                  .flags = TIL_PS_AVERAGE,
	                                                                  .initializer = TIL_PS_UNIFORM,
	                                                                  .initial_scale = 1,
	                                                                  .optimizer = optimizer});
	struct ps_store *store = store_on(&spec, 0, 1);
	uint64_t seed = 7;

	memset(&reference, 0, sizeof(reference));
	for (size_t i = 0; i < LENGTH; i++)
		reference.p[i] = wide_at(ps_dense_values(store), i, type);
	for (int step = 1; step <= STEPS; step++) {
		if (step == STEPS / 2)
			ps_store_set_learning_rate(store, optimizer.learning_rate /= 2);
		fill_random(pushed, LENGTH, type, &seed);
		fill_random(wide, LENGTH, ps_state_type(type), &seed);
		ps_reduce(memcpy(sum, wide, sizeof(sum)), pushed, LENGTH, type, TIL_PS_REDUCE_SUM);
		push_in_pieces(store, &spec, pushed, wide, sum, &cuts);
		for (size_t i = 0; i < LENGTH; i++)
			exact[i] = wide_at(sum, i, type);
		for (size_t at = 0; at < LENGTH; at += ROW)
			reference_row(&optimizer, step, exact + at, reference.p + at, reference.first + at,
			              reference.second + at);
	}
	for (size_t i = 0; i < LENGTH; i++)
		if (!(fabs(wide_at(ps_dense_values(store), i, type) - reference.p[i]) <
		      (type == TIL_PS_FLOAT64 ? 1e-12 : 2e-5)))
			cr_assert_fail("%s, %s, rule case %d: element %zu is %g, not %g", ps_kernels->name,
			               til_ps_type_name(type), rule, i, wide_at(ps_dense_values(store), i, type),
			               reference.p[i]);
	return store;
}

Test(dense, every_rule_matches_the_reference_with_the_same_bits_in_any_set_and_any_pieces)
{
	for (enum til_ps_type type = 0; type <= TIL_PS_BFLOAT16; type++) {
		for (int rule = 0; rule < RULE_CASES; rule++) {
			ps_kernels = &ps_kernels_portable;

			struct ps_store *first = train_beside_reference(type, rule, 0);

			for (unsigned set = 0; ps_kernels_supported(set); set++) {
				ps_kernels = ps_kernels_supported(set);

				struct ps_store *other = train_beside_reference(type, rule, set + 1);

				cr_expect(!memcmp(ps_dense_values(first), ps_dense_values(other),
				                  LENGTH * ps_type_size(ps_state_type(type))),
				          "%s, %s, rule case %d", ps_kernels->name, til_ps_type_name(type), rule);
				ps_store_destroy(other);
			}
			ps_store_destroy(first);
		}
	}
}

Test(dense, a_sparse_table_with_every_row_pushed_has_the_bits_of_a_dense_one)
{
	static char gradients[LENGTH * 8], start[LENGTH * 8], expected[LENGTH * 8], pulled[LENGTH * 8];
	uint64_t ids[ROWS], seed = 3;

	fill_random(ids, ROWS, TIL_PS_INT64, &seed);
	for (int trial = 0; trial < 6 * RULE_CASES * 3; trial++) {
		struct til_ps_table_options options = {
		        .row_length = ROW, .type = trial % 6, .optimizer = rule_case(trial / 6 % RULE_CASES)};
		const struct ps_kernels *kernels = ps_kernels_supported(trial / 6 / RULE_CASES);

		/* Sparse Adam puts its epsilon elsewhere. */
		if (!kernels || options.optimizer.rule == TIL_PS_ADAM ||
		    (options.type >= TIL_PS_INT32 && options.optimizer.rule > TIL_PS_ASSIGN))
			continue;
		ps_kernels = kernels;

		struct ps_store *sparse = store_of(options), *dense = (options.length = LENGTH, store_of(options));
		struct ps_update update;

		fill_random(start, LENGTH, options.type, &seed);
		ps_dense_set(dense, 0, LENGTH, start);
		expect_ok(ps_sparse_set(sparse, ids, ROWS, start));
		for (int step = 0; step < 3; step++) {
			fill_random(gradients, LENGTH, options.type, &seed);
			ps_store_begin_update(dense, 2, &update);
			ps_dense_update(dense, &update, 0, LENGTH, gradients, NULL);
			ps_store_begin_update(sparse, 2, &update);
			ps_widen(start, gradients, LENGTH, options.type);
			expect_ok(ps_sparse_update(sparse, &update, ids, ROWS, step ? gradients : start, !step));
		}
		ps_narrow(expected, ps_dense_values(dense), LENGTH, options.type);
		expect_ok(ps_sparse_pull(sparse, ids, ROWS, pulled));
		cr_expect(!memcmp(pulled, expected, LENGTH * ps_type_size(options.type)), "trial %d", trial);
		ps_store_destroy(dense);
		ps_store_destroy(sparse);
	}
}

Test(dense, integers_start_from_the_constant_and_sum_exactly)
{
	struct ps_store *store =
	        store_of((struct til_ps_table_options){.length = 2, .type = TIL_PS_INT64, .initial_mean = -5});
	struct ps_update update;

	ps_store_begin_update(store, 2, &update);
	ps_dense_update(store, &update, 0, 2, (int64_t[]){INT64_MAX, 1}, (int64_t[]){0, 10});
	cr_expect_arr_eq(ps_dense_values(store), ((int64_t[]){INT64_MAX - 5, 6}), 16);
	ps_store_destroy(store);
}

Test(dense, a_mean_divides_by_the_workers_of_each_round)
{
	struct ps_store *store = store_of((struct til_ps_table_options){.length = 1, .optimizer.rule = TIL_PS_MEAN});
	struct ps_update update;

	for (uint32_t workers = 7; workers; workers--) {
		ps_store_begin_update(store, workers, &update);
		ps_dense_update(store, &update, 0, 1, &(float){21}, NULL);
		cr_expect_eq(*(const float *)ps_dense_values(store), 21 / (float)workers);
	}
	cr_expect_eq(ps_store_usage(store).steps, 7);
	ps_store_destroy(store);
}

Test(dense, initial_values_are_the_same_on_any_number_of_shards)
{
	enum {
		BIG = 200003,
		SHARDS = 7
	};
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){
	        .length = BIG, .initializer = TIL_PS_NORMAL, .initial_scale = 1, .seed = 4});
	struct ps_store *whole = store_on(&spec, 0, 1);
	const float *values = ps_dense_values(whole);

	for (uint32_t shard = 0; shard < SHARDS; shard++) {
		struct ps_store *part = store_on(&spec, shard, SHARDS);
		struct ps_range range = ps_dense_range(BIG, 1, 1, shard, SHARDS);

		cr_expect(!memcmp(ps_dense_values(part), values + range.begin, (range.end - range.begin) * 4));
		ps_store_destroy(part);
	}
	cr_expect_neq(values[0], values[1 << 16], "blocks of the table do not repeat");
	ps_store_destroy(whole);
}

Test(dense, a_table_larger_than_memory_is_refused_with_its_size)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.length = PS_LENGTH_MAX});
	struct ps_store_place place = {.shard_count = 1, .range.end = PS_LENGTH_MAX, .numa_node = -1};
	struct ps_store *store;

	expect_error(ps_store_create(&spec, &place, &store), -ENOMEM, "\"table\" needs 1073741825 MiB");
}
