#include "initial.h"

#include "kernels/kernels.h"

#include <string.h>

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

void ps_fill(void *wide, size_t count, enum til_ps_type type, double value)
{
	if (value == 0) {
		memset(wide, 0, count * ps_type_size(ps_state_type(type)));
		return;
	}
	for (size_t i = 0; i < count; i++) {
		if (type == TIL_PS_FLOAT64)
			((double *)wide)[i] = value;
		else if (type == TIL_PS_INT32)
			((int32_t *)wide)[i] = (int32_t)value;
		else if (type == TIL_PS_INT64)
			((int64_t *)wide)[i] = (int64_t)value;
		else
			((float *)wide)[i] = (float)value;
	}
}

void ps_initialize(const struct ps_table_spec *spec, void *wide, uint64_t id, uint32_t first, size_t count)
{
	enum {
		BLOCK = 256
	};
	const struct til_ps_table_options *options = &spec->options;
	double mean = options->initial_mean, scale = options->initial_scale;

	if (options->initializer == TIL_PS_CONSTANT) {
		ps_fill(wide, count, options->type, mean);
		return;
	}

	uint64_t key = ps_hash_id(id + ps_hash_id(options->seed ^ UINT64_C(0x9e3779b97f4a7c15)));

	for (size_t at = 0; at < count; at += BLOCK) {
		size_t block = count - at < BLOCK ? count - at : BLOCK;
		float draws[BLOCK];

		ps_kernels->draw(draws, key, first + (uint32_t)at, block, options->initializer == TIL_PS_NORMAL);
		if (options->type == TIL_PS_FLOAT64)
			for (size_t i = 0; i < block; i++)
				((double *)wide)[at + i] = mean + scale * draws[i];
		else
			for (size_t i = 0; i < block; i++)
				((float *)wide)[at + i] = (float)mean + (float)scale * draws[i];
	}
}
