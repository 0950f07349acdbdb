/* The inspector: an engine's thread that serves metrics and packet captures to the process's owner. */
#ifndef TILLITE_INSPECT_INSPECTOR_H
#define TILLITE_INSPECT_INSPECTOR_H

#include "inspect/tap.h"

#include <tillite/metrics.h>
#include <tillite/settings.h>

struct inspector_options {
	const struct til_settings *settings;
	const char *name; /* As "worker-3", or NULL for the program's name. */
	const struct til_address *address;
	unsigned lcores;
	int metrics_socket; /* As in til_engine_options. */
};

/* The thread inherits the caller's CPU affinity and blocks every signal. */
int inspector_open(const struct inspector_options *options, struct inspector **inspector);
/* No thread may be using a tap. Finishes the captures in bounded time. No source runs afterwards. */
void inspector_close(struct inspector *inspector);
/* In a forked child: close the descriptors and do nothing else. */
void inspector_forget(struct inspector *inspector);
struct tap *inspector_tap(struct inspector *inspector, unsigned lcore);
/* Report the lcore's counters. The stack must outlive the inspector. */
void inspector_watch_stack(struct inspector *inspector, unsigned lcore, struct til_stack *stack);

/* What til_engine_add_metrics() and til_engine_remove_metrics() do. */
int inspector_add_source(struct inspector *inspector, til_metrics_source_fn *source, void *context);
void inspector_remove_source(struct inspector *inspector, til_metrics_source_fn *source, void *context);

/* @p key holds only letters, digits, '_' and '/', as in "ps_table_rows/table/weights/shard/0". */
typedef void inspector_figure_fn(void *context, const char *key, uint64_t value);
/* Give every figure, for DPDK telemetry. Any thread. */
int inspector_each_figure(struct inspector *inspector, inspector_figure_fn *visit, void *context);

#endif
