#include "optimizer.h"

#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

enum ps_formula ps_formula_of(const struct ps_table_spec *spec)
{
	static const enum ps_formula formulas[] = {
	        [TIL_PS_SUM] = PS_FORMULA_ADD,         [TIL_PS_ASSIGN] = PS_FORMULA_ASSIGN,
	        [TIL_PS_MEAN] = PS_FORMULA_ASSIGN,     [TIL_PS_SGD] = PS_FORMULA_SGD,
	        [TIL_PS_ADAGRAD] = PS_FORMULA_ADAGRAD, [TIL_PS_ROWWISE_ADAGRAD] = PS_FORMULA_ROWWISE,
	        [TIL_PS_ADAM] = PS_FORMULA_ADAM,       [TIL_PS_ADAMW] = PS_FORMULA_ADAM,
	        [TIL_PS_FTRL] = PS_FORMULA_FTRL,
	};
	const struct til_ps_optimizer *optimizer = &spec->options.optimizer;

	return optimizer->rule == TIL_PS_SGD && optimizer->momentum != 0 ? PS_FORMULA_MOMENTUM
	                                                                 : formulas[optimizer->rule];
}

static void add_column(struct ps_layout *layout, enum til_ps_type type, const char *name, uint32_t length,
                       double initial)
{
	size_t bytes = length * ps_type_size(type);

	layout->columns[layout->column_count++] = (struct ps_column){name, length, type, bytes, initial};
	layout->item_bytes += bytes;
}

struct ps_layout ps_layout_of(const struct ps_table_spec *spec)
{
	enum ps_formula formula = ps_formula_of(spec);
	uint32_t length = ps_spec_is_sparse(spec) || formula == PS_FORMULA_ROWWISE ? spec->options.row_length : 1;
	double accumulator = spec->options.optimizer.initial_accumulator;
	enum til_ps_type type = ps_state_type(spec->options.type);
	struct ps_layout layout = {.item_length = length, .wide_bytes = length * ps_type_size(type)};

	add_column(&layout, ps_stored_type(&spec->options), "values", length, 0);
	switch (formula) {
	case PS_FORMULA_MOMENTUM:
		add_column(&layout, type, "momentum_buffer", length, 0);
		break;
	case PS_FORMULA_ADAGRAD:
		add_column(&layout, type, "sum", length, accumulator);
		break;
	case PS_FORMULA_ROWWISE:
		add_column(&layout, type, "sum", 1, accumulator);
		break;
	case PS_FORMULA_ADAM:
		add_column(&layout, type, "exp_avg", length, 0);
		add_column(&layout, type, "exp_avg_sq", length, 0);
		break;
	case PS_FORMULA_FTRL:
		add_column(&layout, type, "z", length, 0);
		add_column(&layout, type, "n", length, accumulator);
		break;
	default:
		break;
	}
	layout.state_bytes = layout.item_bytes - layout.columns[0].bytes;
	if (spec->options.expire_after)
		add_column(&layout, TIL_PS_INT32, "last_step", 1, 0);
	return layout;
}

bool ps_steps_matter(const struct ps_table_spec *spec)
{
	const struct til_ps_optimizer *optimizer = &spec->options.optimizer;

	return ps_formula_of(spec) == PS_FORMULA_ADAM || optimizer->dampening != 0 ||
	       optimizer->learning_rate_decay != 0 || ps_spec_has_row_options(spec);
}

/* By squaring, as pow() may round differently on another machine. */
static double power(double base, uint64_t exponent)
{
	double result = 1;

	while (exponent && base > 0x1p-64) {
		result *= exponent % 2 ? base : 1;
		base *= base;
		exponent /= 2;
	}
	return exponent ? 0 : result;
}

static void adam_scalars(const struct ps_table_spec *spec, uint64_t step, double *k)
{
	const struct til_ps_optimizer *optimizer = &spec->options.optimizer;
	double second_correction = sqrt(1 - power(optimizer->beta2, step));

	k[PS_FIRST_KEEP] = optimizer->beta1;
	k[PS_FIRST_GAIN] = 1 - optimizer->beta1;
	k[PS_SECOND_KEEP] = optimizer->beta2;
	k[PS_SECOND_GAIN] = 1 - optimizer->beta2;
	k[PS_SHRINK] = 1;
	if (optimizer->rule == TIL_PS_ADAMW) {
		k[PS_SHRINK] -= k[PS_RATE] * optimizer->weight_decay;
		k[PS_WEIGHT_DECAY] = 0;
	}
	k[PS_RATE] /= 1 - power(optimizer->beta1, step);
	k[PS_ROOT_SCALE] = 1 / second_correction;
	/* SparseAdam adds epsilon before the correction. */
	if (optimizer->rule == TIL_PS_ADAM && ps_spec_is_sparse(spec))
		k[PS_EPSILON] /= second_correction;
}

void ps_scalars_compute(const struct ps_table_spec *spec, double learning_rate, uint32_t workers,
                        struct ps_update *update)
{
	const struct til_ps_optimizer *optimizer = &spec->options.optimizer;
	bool averages = optimizer->rule == TIL_PS_MEAN || spec->options.flags & TIL_PS_AVERAGE;
	double divisor = averages && workers ? workers : 1;
	double k[PS_SCALAR_COUNT] = {
	        [PS_GRADIENT_SCALE] = 1 / divisor,
	        [PS_RATE] = learning_rate,
	        [PS_WEIGHT_DECAY] = optimizer->weight_decay,
	        [PS_EPSILON] = optimizer->epsilon,
	};

	switch (ps_formula_of(spec)) {
	case PS_FORMULA_ADD:
	case PS_FORMULA_ASSIGN:
		k[PS_DIVISOR] = divisor;
		break;
	case PS_FORMULA_MOMENTUM:
		k[PS_FIRST_KEEP] = optimizer->momentum;
		k[PS_FIRST_GAIN] = update->step == 1 ? 1 : 1 - optimizer->dampening;
		k[PS_NESTEROV] = optimizer->nesterov;
		break;
	case PS_FORMULA_ADAGRAD:
	case PS_FORMULA_ROWWISE:
		k[PS_RATE] /= 1 + (double)(update->step - 1) * optimizer->learning_rate_decay;
		break;
	case PS_FORMULA_ADAM:
		adam_scalars(spec, update->step, k);
		break;
	case PS_FORMULA_FTRL:
		k[PS_RATE] = 1 / learning_rate;
		k[PS_FTRL_BETA] = optimizer->beta1;
		k[PS_FTRL_L1] = optimizer->l1;
		k[PS_FTRL_L2] = optimizer->l2;
		break;
	default:
		break;
	}
	if (spec->options.type == TIL_PS_FLOAT64)
		memcpy(update->float64, k, sizeof(k));
	else
		for (int i = 0; i < PS_SCALAR_COUNT; i++)
			update->float32[i] = (float)k[i];
}
