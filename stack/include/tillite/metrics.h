/** @file Histograms, and the figures that a running process shows to `tillite top`, Prometheus and DPDK telemetry. */
#ifndef TILLITE_METRICS_H
#define TILLITE_METRICS_H

#include <tillite/base.h>

#define TIL_HISTOGRAM_PRECISION_BITS 6
#define TIL_HISTOGRAM_BUCKETS ((65 - TIL_HISTOGRAM_PRECISION_BITS) << TIL_HISTOGRAM_PRECISION_BITS)

TIL_BEGIN_DECLS

struct til_engine;
struct til_metrics;
struct til_metrics_server;
struct til_settings;

/**
 * Add to a counter that a metrics source reads from another thread. Every write to such a counter must go through
 * this, and every read from another thread through til_counter_read(). Only one thread at a time may write it: this
 * is a relaxed load and store, as cheap as `+=`, and not an atomic increment.
 */
static inline void til_counter_add(uint64_t *counter, uint64_t amount)
{
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
	/* The one instruction that clang makes of the portable form below. gcc would make three. */
	__asm__("addq %1, %0" : "+m"(*counter) : "er"(amount));
#else
	__atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + amount, __ATOMIC_RELAXED);
#endif
}

/** Read a counter, or a member of a histogram, that another thread may be writing. */
static inline uint64_t til_counter_read(const uint64_t *counter)
{
	return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

/** Counts values to within 1/64 of their size. Start it at zero. One thread records; any may read. */
struct til_histogram {
	uint64_t count;
	uint64_t sum;
	uint64_t buckets[TIL_HISTOGRAM_BUCKETS];
};

static inline void til_histogram_record(struct til_histogram *histogram, uint64_t value)
{
	int shift = 63 - TIL_HISTOGRAM_PRECISION_BITS - __builtin_clzll(value | 1u << TIL_HISTOGRAM_PRECISION_BITS);

	til_counter_add(&histogram->buckets[((uint64_t)shift << TIL_HISTOGRAM_PRECISION_BITS) + (value >> shift)], 1);
	til_counter_add(&histogram->count, 1);
	til_counter_add(&histogram->sum, value);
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

/** Show one source under @p name, to `tillite top` and at `metrics-listen`, in a process that has no engine yet. */
TIL_API int til_metrics_server_open(const struct til_settings *settings, const char *name,
                                    til_metrics_source_fn *source, void *context, struct til_metrics_server **server);
/**
 * Ignores NULL, and leaves til_last_error() as it is.
 * @return The socket that listens at `metrics-listen`, for til_engine_options, so that the port stays the same and no
 *         scrape is refused meanwhile. The caller closes it. 0 if there is none.
 */
TIL_API int til_metrics_server_close(struct til_metrics_server *server);

/* @p labels is NULL, or names and values in turn, ended by NULL. Values may hold any text. */
TIL_API void til_metrics_counter(struct til_metrics *metrics, const char *name, const char *const *labels,
                                 uint64_t value);
TIL_API void til_metrics_gauge(struct til_metrics *metrics, const char *name, const char *const *labels, double value);
/** A histogram of nanoseconds. */
TIL_API void til_metrics_latency(struct til_metrics *metrics, const char *name, const char *const *labels,
                                 const struct til_histogram *histogram);

TIL_END_DECLS

#endif
