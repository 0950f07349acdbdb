/* The parameter server's metrics, for `tillite top`, Prometheus and telemetry. They are read without the loops' locks.
 */
#include "node/node.h"

#include "cluster/scheduler/scheduler.h"
#include <stdio.h>

static void report_worker(const struct ps_worker_stats *stats, struct til_metrics *metrics)
{
	til_metrics_latency(metrics, "ps_request_latency", NULL, &stats->latency);
	til_metrics_counter(metrics, "ps_requests_total", NULL, til_counter_read(&stats->latency.count));
	til_metrics_counter(metrics, "ps_pushed_bytes_total", NULL, til_counter_read(&stats->pushed_bytes));
	til_metrics_counter(metrics, "ps_pulled_bytes_total", NULL, til_counter_read(&stats->pulled_bytes));
}

static void report_table(const struct ps_table *table, const char *shard, struct til_metrics *metrics)
{
	const char *const labels[] = {"table", ps_table_name(table), "shard", shard, NULL};
	struct ps_store_usage usage = ps_store_usage(ps_table_store(table));

	til_metrics_gauge(metrics, "ps_table_bytes", labels, (double)usage.bytes);
	til_metrics_gauge(metrics, "ps_table_rows", labels, (double)usage.rows);
	til_metrics_counter(metrics, "ps_table_steps_total", labels, usage.steps);
	til_metrics_counter(metrics, "ps_table_evictions_total", labels, usage.evictions);
}

static void report_shard(const struct til_ps *ps, uint32_t index, struct til_metrics *metrics)
{
	const struct ps_shard *shard = ps->loops[index].shard;
	const struct ps_reader_stats *readers = ps_shard_reader_stats(shard);
	char number[16], worker[16];
	const char *const labels[] = {"worker", worker, "shard", number, NULL};

	snprintf(number, sizeof(number), "%u", ps_shard_at(ps->first_map, ps->info->host, index));
	for (uint32_t id = 0; id < ps_shard_table_limit(shard); id++) {
		const struct ps_table *table = ps_shard_table(shard, id);

		if (table)
			report_table(table, number, metrics);
	}
	til_metrics_counter(metrics, "ps_reader_pulls_total", labels + 2, til_counter_read(&readers->pulls));
	til_metrics_counter(metrics, "ps_reader_pulled_bytes_total", labels + 2,
	                    til_counter_read(&readers->pulled_bytes));
	if (!index)
		til_metrics_gauge(metrics, "ps_readers", NULL, (double)til_counter_read(&readers->present));
	for (uint32_t rank = 0; rank < ps->info->worker_capacity; rank++) {
		snprintf(worker, sizeof(worker), "%u", rank);
		if (rank < ps->info->worker_count || ps_shard_times_last(shard, rank))
			til_metrics_counter(metrics, "ps_worker_last_total", labels, ps_shard_times_last(shard, rank));
	}
}

static void report_checkpoints(const struct ps_checkpoint_stats *stats, struct til_metrics *metrics)
{
	til_metrics_counter(metrics, "ps_checkpoints_total", NULL, til_counter_read(&stats->written));
	til_metrics_counter(metrics, "ps_checkpoint_failures_total", NULL, til_counter_read(&stats->failed));
	til_metrics_gauge(metrics, "ps_checkpoint_age_seconds", NULL, (double)til_counter_read(&stats->age_ns) / 1e9);
	til_metrics_gauge(metrics, "ps_checkpoint_duration_seconds", NULL,
	                  (double)til_counter_read(&stats->duration_ns) / 1e9);
}

void ps_node_report(void *context, struct til_metrics *metrics)
{
	struct til_ps *ps = context;

	if (ps_member_checkpoint_stats(ps->member))
		report_checkpoints(ps_member_checkpoint_stats(ps->member), metrics);
	if (ps->options.roles == TIL_PS_SCHEDULER)
		return;
	if (ps->loops->worker)
		report_worker(ps_worker_stats(ps->loops->worker), metrics);
	if (ps->info->server_rank >= 0)
		til_metrics_gauge(metrics, "ps_waiting_for_job", NULL, 0);
	pthread_mutex_lock(&ps->metrics_lock);
	if (ps->served)
		ps_node_report_serving(ps, metrics);
	for (uint32_t index = 0; index < ps->info->lcores; index++)
		report_shard(ps, index, metrics);
	pthread_mutex_unlock(&ps->metrics_lock);
}
