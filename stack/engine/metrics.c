/* The metrics of ports and lcores, and the start of DPDK's telemetry. */
#include "engine/engine.h"

#include <errno.h>

static void add_traffic(struct port_traffic *sum, const struct port_traffic *part)
{
	sum->packets += til_counter_read(&part->packets);
	sum->bytes += til_counter_read(&part->bytes);
}

static void report_port(struct port *port, struct til_metrics *metrics)
{
	const char *const labels[] = {"port", port->name, NULL};
	struct port_drops drops = port->can.lossless ? (struct port_drops){0} : port->ops->read_drops(port);
	struct port_traffic rx = {0}, tx = {0};
	uint64_t unexpected_ids = 0;

	for (unsigned lcore = 0; lcore < port->config->lcores; lcore++) {
		add_traffic(&rx, &port->queues[lcore]->rx);
		add_traffic(&tx, &port->queues[lcore]->tx);
		drops.tx_errors += til_counter_read(&port->queues[lcore]->tx_dropped);
		unexpected_ids += til_counter_read(&port->queues[lcore]->rx_unexpected_ip_id);
	}
	til_metrics_counter(metrics, "port_rx_packets_total", labels, rx.packets);
	til_metrics_counter(metrics, "port_rx_bytes_total", labels, rx.bytes);
	til_metrics_counter(metrics, "port_tx_packets_total", labels, tx.packets);
	til_metrics_counter(metrics, "port_tx_bytes_total", labels, tx.bytes);
	til_metrics_gauge(metrics, "port_up", labels, port->can.lossless || port->links_up);
	if (port->can.lossless)
		return;
	til_metrics_counter(metrics, "port_rx_missed_total", labels, drops.rx_missed);
	til_metrics_counter(metrics, "port_rx_nombuf_total", labels, drops.rx_nombuf);
	til_metrics_counter(metrics, "port_rx_errors_total", labels, drops.rx_errors);
	til_metrics_counter(metrics, "port_tx_errors_total", labels, drops.tx_errors);
	if (port->link_options.sockets)
		til_metrics_counter(metrics, "port_rx_unexpected_ip_id_total", labels, unexpected_ids);
}

static void report_lcore(const struct til_lcore *lcore, struct til_metrics *metrics)
{
	char number[8];
	const char *const labels[] = {"lcore", number, NULL};

	snprintf(number, sizeof(number), "%u", lcore->index);
	til_metrics_counter(metrics, "lcore_yields_total", labels, lcore->idle.yields);
	til_metrics_counter(metrics, "lcore_sleeps_total", labels, lcore->idle.sleeps);
	til_metrics_counter(metrics, "lcore_handed_over_total", labels, til_counter_read(&lcore->hand_off.handed_over));
	til_metrics_counter(metrics, "lcore_hand_off_drops_total", labels, til_counter_read(&lcore->hand_off.drops));
	til_metrics_gauge(metrics, "lcore_core", labels, lcore->core.number);
	stalls_report(&lcore->stalls, number, metrics);
}

static void report(void *context, struct til_metrics *metrics)
{
	struct til_engine *engine = context;

	for (unsigned index = 0; index < engine->lcore_count; index++)
		report_lcore(engine->lcores[index], metrics);
	report_port(engine_local_port(engine), metrics);
	til_metrics_gauge(metrics, "local_links", NULL, __builtin_popcountll(engine_local_port(engine)->links_up));
	for (unsigned index = 0; index < engine->network_ports; index++)
		report_port(engine->ports.ports[index], metrics);
}

int metrics_open(struct til_engine *engine, int socket)
{
	struct inspector_options options = {engine->settings, engine->endpoint.name, &engine->endpoint.address,
	                                    engine->lcore_count, socket};
	int status = inspector_open(&options, &engine->inspector);

	if (status)
		return status;
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		engine->lcores[index]->tap = inspector_tap(engine->inspector, index);
		inspector_watch_stack(engine->inspector, index, engine->lcores[index]->stack);
	}
	return (status = telemetry_start(engine->profile, engine->settings, engine_each_metric))
	               ? status
	               : til_engine_add_metrics(engine, report, engine);
}

int til_engine_add_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context)
{
	return engine->inherited ? engine_refuse_inherited() : inspector_add_source(engine->inspector, source, context);
}

void til_engine_remove_metrics(struct til_engine *engine, til_metrics_source_fn *source, void *context)
{
	if (!engine->inherited)
		inspector_remove_source(engine->inspector, source, context);
}
