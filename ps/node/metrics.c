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

static void report_replication(const struct ps_partition *partition, const struct ps_replica_stats *stats,
                               const char *const *labels, struct til_metrics *metrics)
{
	uint64_t since_ns = stats->lag_since_ns, now_ns = til_clock_ns();

	til_metrics_gauge(metrics, "ps_shard_primary", labels, partition->primary.host);
	til_metrics_gauge(metrics, "ps_shard_backup", labels,
	                  partition->backup_state == PS_NO_BACKUP ? -1 : partition->backup.host);
	til_metrics_gauge(metrics, "ps_shard_backup_state", labels, partition->backup_state);
	til_metrics_gauge(metrics, "ps_shard_lag_bytes", labels, (double)stats->lag_bytes);
	til_metrics_gauge(metrics, "ps_shard_lag_seconds", labels,
	                  since_ns && since_ns < now_ns ? ps_seconds(now_ns - since_ns) : 0);
}

static void report_shard(const struct til_ps *ps, const struct ps_hosted *hosted, struct til_metrics *metrics)
{
	const struct ps_shard *shard = hosted->shard;
	const struct ps_reader_stats *readers = ps_shard_reader_stats(shard);
	char number[16], worker[16];
	const char *const labels[] = {"worker", worker, "shard", number, NULL};

	snprintf(number, sizeof(number), "%u", hosted->index);
	if (ps->info->replicas > 1)
		report_replication(&ps->map.current->shards[hosted->index], ps_shard_replica_stats(shard), labels + 2,
		                   metrics);
	for (uint32_t id = 0; id < ps_shard_table_limit(shard); id++) {
		const struct ps_table *table = ps_shard_table(shard, id);

		if (table)
			report_table(table, number, metrics);
	}
	til_metrics_counter(metrics, "ps_reader_pulls_total", labels + 2, til_counter_read(&readers->pulls));
	til_metrics_counter(metrics, "ps_reader_pulled_bytes_total", labels + 2,
	                    til_counter_read(&readers->pulled_bytes));
	for (uint32_t rank = 0; rank < ps->info->worker_capacity; rank++) {
		snprintf(worker, sizeof(worker), "%u", rank);
		if (rank < ps->info->worker_count || ps_shard_times_last(shard, rank))
			til_metrics_counter(metrics, "ps_worker_last_total", labels, ps_shard_times_last(shard, rank));
	}
}

/* A backup reports nothing, so that each table is counted once. */
static void report_host(struct til_ps *ps, struct til_metrics *metrics)
{
	const struct ps_membership *info = ps->info;
	const struct ps_hosted *hosted;
	uint32_t readers = 0;

	pthread_mutex_lock(&ps->map.lock);
	TAILQ_FOREACH (hosted, &ps->map.hosted, link)
		if (!hosted->is_backup && !hosted->is_stopped)
			report_shard(ps, hosted, metrics);
	for (uint32_t reader = 0; reader < info->reader_capacity; reader++)
		readers += ps->map.peers[info->worker_capacity + reader].is_present;
	til_metrics_gauge(metrics, "ps_readers", NULL, readers);
	if (info->replicas > 1) {
		til_metrics_gauge(metrics, "ps_map_epoch", NULL, ps->map.current->epoch);
		til_metrics_counter(metrics, "ps_failovers_total", NULL, ps->map.failovers);
	}
	pthread_mutex_unlock(&ps->map.lock);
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
	if (ps->info->lcores)
		report_host(ps, metrics);
	pthread_mutex_unlock(&ps->metrics_lock);
}
