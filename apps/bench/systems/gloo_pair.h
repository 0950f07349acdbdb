/* Gloo's C++ interface, for two workers, from C. */
#ifndef BENCH_GLOO_PAIR_H
#define BENCH_GLOO_PAIR_H

#include <tillite/base.h>

TIL_BEGIN_DECLS

enum gloo_variant {
	GLOO_AS_PYTORCH,
	GLOO_HALVING_DOUBLING,
	GLOO_BUSY_POLLING,
	GLOO_VARIANTS
};

/* Both return 0, or a til_fail() error. Every allreduce is on the same buffer. */
int gloo_pair_connect(const char *folder, unsigned rank, void (*add)(float *sum, const float *more, size_t count));
int gloo_pair_allreduce(enum gloo_variant variant, float *values, size_t count);

TIL_END_DECLS

#endif
