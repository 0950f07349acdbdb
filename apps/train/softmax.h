/* From scores to a prediction, a loss and its gradient. */
#ifndef TRAIN_SOFTMAX_H
#define TRAIN_SOFTMAX_H

#include <math.h>
#include <stddef.h>

static inline size_t best_score(const float *scores, size_t count)
{
	size_t best = 0;

	for (size_t i = 1; i < count; i++)
		if (scores[i] > scores[best])
			best = i;
	return best;
}

/* Returns the cross-entropy loss, and replaces each score by the loss's derivative with respect to it. */
static inline float softmax_loss(float *scores, size_t count, size_t label)
{
	float highest = scores[best_score(scores, count)], shortfall = highest - scores[label], total = 0;

	for (size_t i = 0; i < count; i++) {
		scores[i] = expf(scores[i] - highest);
		total += scores[i];
	}
	for (size_t i = 0; i < count; i++)
		scores[i] = scores[i] / total - (float)(i == label);
	return shortfall + logf(total);
}

/* to += scale * from */
static inline void add_scaled(float *restrict to, const float *restrict from, float scale, size_t count)
{
	for (size_t i = 0; i < count; i++)
		to[i] += scale * from[i];
}

#endif
