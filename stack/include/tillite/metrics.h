/** @file Histograms, and the figures that a running process shows to `tillite top`, Prometheus and DPDK telemetry. */
#ifndef TILLITE_METRICS_H
#define TILLITE_METRICS_H

#include <tillite/base.h>

#define TIL_HISTOGRAM_PRECISION_BITS 6
#define TIL_HISTOGRAM_BUCKETS ((65 - TIL_HISTOGRAM_PRECISION_BITS) << TIL_HISTOGRAM_PRECISION_BITS)

TIL_BEGIN_DECLS

struct til_engine;
struct til_metrics;

/** Counts values to within 1/64 of their size. Start it at zero. One thread records; any may read. */
struct til_histogram {
	uint64_t count;
	uint64_t sum;
	uint64_t buckets[TIL_HISTOGRAM_BUCKETS];
};

static inline void til_histogram_record(struct til_histogram *histogram, uint64_t value)
{
	int shift = 63 - TIL_HISTOGRAM_PRECISION_BITS - __builtin_clzll(value | 1u << TIL_HISTOGRAM_PRECISION_BITS);

	histogram->buckets[((uint64_t)shift << TIL_HISTOGRAM_PRECISION_BITS) + (value >> shift)]++;
	histogram->count++;
	histogram->sum += value;
}

/** The value that a share @p quantile, from 0 to 1, of the recorded ones does not exceed. 0 if there are none. */
TIL_API uint64_t til_histogram_quantile(const struct til_histogram *histogram, double quantile);

/**
 * Reports figures when someone looks. It runs beside the lcores, on the engine's inspection thread or on one of
 * DPDK's telemetry threads. An engine runs one source at a time.
 */
typedef void til_metrics_source_fn(void *context, struct til_metrics *metrics);

TIL_API int til_engine_add_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context);
/** The source is not running on return, and never runs again. */
TIL_API void til_engine_remove_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context);

/* @p labels is NULL, or names and values in turn, ended by NULL. Values may hold any text. */
TIL_API void til_metrics_counter(struct til_metrics *metrics, const char *name, const char *const *labels,
                                 uint64_t value);
TIL_API void til_metrics_gauge(struct til_metrics *metrics, const char *name, const char *const *labels, double value);
/** A histogram of nanoseconds. */
TIL_API void til_metrics_latency(struct til_metrics *metrics, const char *name, const char *const *labels,
                                 const struct til_histogram *histogram);

TIL_END_DECLS

#endif
