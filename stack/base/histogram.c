#include <tillite/metrics.h>

enum {
	BUCKETS_PER_OCTAVE = 1 << TIL_HISTOGRAM_PRECISION_BITS
};

static uint64_t bucket_middle(unsigned bucket)
{
	unsigned shift = bucket < BUCKETS_PER_OCTAVE ? 0 : bucket / BUCKETS_PER_OCTAVE - 1;

	return ((uint64_t)(bucket - shift * BUCKETS_PER_OCTAVE) << shift) + (UINT64_C(1) << shift) / 2;
}

uint64_t til_histogram_quantile(const struct til_histogram *histogram, double quantile)
{
	double wanted = quantile * (double)til_counter_read(&histogram->count);
	uint64_t seen = 0;
	unsigned found = 0;

	for (unsigned bucket = 0; bucket < TIL_HISTOGRAM_BUCKETS; bucket++) {
		uint64_t count = til_counter_read(&histogram->buckets[bucket]);

		if (!count)
			continue;
		found = bucket;
		seen += count;
		if ((double)seen >= wanted)
			break;
	}
	return bucket_middle(found);
}
