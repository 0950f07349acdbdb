/* The figures of ports and lcores, and all of the process's figures as DPDK telemetry. */
#include "engine/state.h"

#include <rte_telemetry.h>

static void add_up(struct port_counters *sum, const struct port_counters *part)
{
	sum->rx.packets += part->rx.packets;
	sum->rx.bytes += part->rx.bytes;
	sum->tx.packets += part->tx.packets;
	sum->tx.bytes += part->tx.bytes;
}

static void report_traffic(struct til_metrics *metrics, const char *const *labels, const struct port_counters *sum)
{
	til_metrics_counter(metrics, "port_rx_packets_total", labels, sum->rx.packets);
	til_metrics_counter(metrics, "port_rx_bytes_total", labels, sum->rx.bytes);
	til_metrics_counter(metrics, "port_tx_packets_total", labels, sum->tx.packets);
	til_metrics_counter(metrics, "port_tx_bytes_total", labels, sum->tx.bytes);
}

static void report_wire(struct til_engine *engine, unsigned link, struct til_metrics *metrics)
{
	struct wire *wire = &engine->wires[link];
	const char *const labels[] = {"port", wire->name, NULL};
	struct port_counters sum = {0};
	struct rte_eth_stats device = {0};

	if (!wire->queues[0].socket.rings)
		rte_eth_stats_get(wire->port, &device);
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		add_up(&sum, &engine->lcores[index]->wire_counters[link]);
		device.oerrors += wire->queues[index].refused;
		if (wire->queues[index].socket.rings)
			wire->missed += packet_socket_missed(&wire->queues[index].socket);
	}
	report_traffic(metrics, labels, &sum);
	til_metrics_counter(metrics, "port_rx_missed_total", labels, device.imissed + wire->missed);
	til_metrics_counter(metrics, "port_rx_nombuf_total", labels, device.rx_nombuf);
	til_metrics_counter(metrics, "port_tx_errors_total", labels, device.oerrors);
	til_metrics_gauge(metrics, "port_up", labels, wire->up);
}

static void report_lcore(const struct til_lcore *lcore, struct til_metrics *metrics)
{
	char number[8];
	const char *const labels[] = {"lcore", number, NULL};

	snprintf(number, sizeof(number), "%u", lcore->index);
	til_metrics_counter(metrics, "lcore_yields_total", labels, lcore->yields);
	til_metrics_counter(metrics, "lcore_sleeps_total", labels, lcore->sleeps);
	til_metrics_counter(metrics, "lcore_handed_over_total", labels, lcore->handed_over);
	til_metrics_counter(metrics, "lcore_hand_off_drops_total", labels, lcore->hand_off_drops);
	til_metrics_gauge(metrics, "lcore_core", labels, lcore->core);
}

static void report(void *context, struct til_metrics *metrics)
{
	static const char *const labels[] = {"port", "local", NULL};
	struct til_engine *engine = context;
	struct port_counters sum = {0};

	for (unsigned index = 0; index < engine->lcore_count; index++) {
		add_up(&sum, &engine->lcores[index]->local_counters);
		report_lcore(engine->lcores[index], metrics);
	}
	report_traffic(metrics, labels, &sum);
	til_metrics_gauge(metrics, "port_up", labels, 1);
	til_metrics_gauge(metrics, "local_links", NULL, peers_count(engine));
	for (unsigned link = 0; link < engine->wire_count; link++)
		report_wire(engine, link, metrics);
}

struct query {
	const char *prefix;
	struct rte_tel_data *answer;
};

static void add_figure(void *context, const char *key, uint64_t value)
{
	const struct query *query = context;

	if (!query->prefix || !strncmp(key, query->prefix, strlen(query->prefix)))
		rte_tel_data_add_dict_u64(query->answer, key, value);
}

static void add_engine(struct til_engine *engine, void *query)
{
	inspector_each_figure(engine->inspector, add_figure, query);
}

static int answer_telemetry(const char *command, const char *prefix, struct rte_tel_data *answer)
{
	(void)command;
	rte_tel_data_start_dict(answer);
	engine_each(add_engine, &(struct query){prefix, answer});
	return 0;
}

static void register_telemetry(void)
{
	rte_telemetry_register_cmd("/tillite/metrics", answer_telemetry,
	                           "Returns tillite's figures. Parameter: a name prefix");
}

int report_open(struct til_engine *engine)
{
	static pthread_once_t registered = PTHREAD_ONCE_INIT;
	struct inspector_options options = {engine->settings, engine->name, &engine->site.address, engine->lcore_count};
	int status = inspector_open(&options, &engine->inspector);

	if (status)
		return status;
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		engine->lcores[index]->tap = inspector_tap(engine->inspector, index);
		inspector_watch_stack(engine->inspector, index, engine->lcores[index]->stack);
	}
	pthread_once(&registered, register_telemetry);
	return til_engine_add_metrics(engine, report, engine);
}

int til_engine_add_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context)
{
	return engine->orphaned ? engine_refuse_orphan() : inspector_add_source(engine->inspector, source, context);
}

void til_engine_remove_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context)
{
	if (!engine->orphaned)
		inspector_remove_source(engine->inspector, source, context);
}
