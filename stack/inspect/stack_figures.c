/* A stack's counters as figures: all of them for the lcore, and those that have moved for links and queue pairs. */
#include "inspect/figures.h"

#include <stdlib.h>
#include <tillite/counters.h>
#include <tillite/stack.h>

/* Past this, queue pairs show only in their lcore's sums: a series each would swamp Prometheus. */
enum {
	MOST_QPS_SHOWN = 256
};

static void report_counters(struct til_metrics *metrics, const char *prefix, const char *const *labels,
                            const struct til_counters *counters, bool zeros_too)
{
	const struct til_counter_info *info;

	for (unsigned i = 0; (info = til_counter_info(i)); i++) {
		char name[128];

		if (!counters->values[i] && !zeros_too)
			continue;
		snprintf(name, sizeof(name), "%s_%s_total", prefix, info->name);
		til_metrics_counter(metrics, name, labels, counters->values[i]);
	}
}

static void report_links(struct til_metrics *metrics, struct til_stack *stack, const char *lcore)
{
	for (unsigned link = 0; link < TIL_MAX_LINKS; link++) {
		struct til_counters counters;
		char number[16];

		if (til_link_read_counters(stack, link, &counters))
			continue;
		snprintf(number, sizeof(number), "%u", link);
		report_counters(metrics, "link", (const char *[]){"lcore", lcore, "link", number, NULL}, &counters,
		                false);
	}
}

static void report_qps(struct til_metrics *metrics, struct til_stack *stack, const char *lcore)
{
	struct til_qp_report *reports = calloc(MOST_QPS_SHOWN, sizeof(*reports));

	if (!reports)
		return;
	size_t count = til_stack_report_qps(stack, reports, MOST_QPS_SHOWN);

	til_metrics_gauge(metrics, "stack_queue_pairs", (const char *[]){"lcore", lcore, NULL}, (double)count);
	for (size_t i = 0; i < count && i < MOST_QPS_SHOWN; i++) {
		char number[16], peer[TIL_ADDRESS_TEXT_MAX];
		const char *labels[] = {"qp", number, "peer", til_address_format(&reports[i].peer, peer), NULL};

		snprintf(number, sizeof(number), "0x%06x", reports[i].qp_num);
		til_metrics_gauge(metrics, "qp_path_mtu_bytes", labels, reports[i].path_mtu);
		til_metrics_gauge(metrics, "qp_window_packets", labels, reports[i].window);
		til_metrics_gauge(metrics, "qp_round_trip_seconds", labels, (double)reports[i].round_trip_ns * 1e-9);
		report_counters(metrics, "qp", labels, &reports[i].counters, false);
	}
	free(reports);
}

void report_stack(struct til_metrics *metrics, struct til_stack *stack, unsigned lcore)
{
	struct til_counters counters;
	char number[16];

	snprintf(number, sizeof(number), "%u", lcore);
	til_stack_read_counters(stack, &counters);
	report_counters(metrics, "stack", (const char *[]){"lcore", number, NULL}, &counters, true);
	report_links(metrics, stack, number);
	report_qps(metrics, stack, number);
}
