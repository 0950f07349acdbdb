#include "inspect/top.h"

#include <stdlib.h>
#include <string.h>

struct readings {
	const struct til_figures *before, *after;
	double seconds;
};

static const char *label_of(const struct til_figure *figure, const char *name)
{
	for (const char *const *label = figure->labels; *label; label += 2)
		if (!strcmp(label[0], name))
			return label[1];
	return "";
}

/* Sanitise another process's text, so that it cannot send escape codes to the terminal or break the JSON. */
static json_t *printable(const char *text)
{
	json_t *as_utf8 = json_string(text);
	char shown[2 * TIL_ERROR_MAX] = "";

	for (size_t i = 0; text[i] && i < sizeof(shown) - 1; i++) {
		unsigned char byte = (unsigned char)text[i];

		shown[i] = (char)(byte < ' ' || (byte > '~' && !as_utf8) ? '?' : byte);
	}
	json_decref(as_utf8);
	return json_string_nocheck(shown);
}

static double sum(const struct til_figures *figures, const char *name)
{
	const struct til_figure *figure;
	double total = 0;

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++)
		if (!strcmp(figure->name, name))
			total += figure->value;
	return total;
}

static double growth(double before, double after)
{
	return after > before ? after - before : 0;
}

static json_t *rate(const struct readings *readings, const char *name)
{
	return json_real(growth(sum(readings->before, name), sum(readings->after, name)) / readings->seconds);
}

/* An object that maps each value of @p label to the sum, or the largest, of the figures called @p name. */
static json_t *group(const struct til_figures *figures, const char *name, const char *label, bool largest)
{
	const struct til_figure *figure;
	json_t *groups = json_object();

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++) {
		if (strcmp(figure->name, name) != 0)
			continue;
		json_t *key = printable(label_of(figure, label));
		double so_far = json_real_value(json_object_get(groups, json_string_value(key)));

		json_object_set_new(groups, json_string_value(key),
		                    json_real(so_far + (largest ? growth(so_far, figure->value) : figure->value)));
		json_decref(key);
	}
	return groups;
}

static double at(const json_t *groups, const char *key)
{
	return json_number_value(json_object_get(groups, key));
}

static void add_latencies(struct til_histogram *total, const struct til_figures *figures, const char *name, int sign)
{
	const struct til_figure *figure;

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++) {
		if (!figure->histogram || strcmp(figure->name, name) != 0)
			continue;
		for (unsigned bucket = 0; bucket < TIL_HISTOGRAM_BUCKETS; bucket++) {
			uint64_t count = figure->histogram->buckets[bucket];

			if (sign < 0 && count > total->buckets[bucket])
				count = total->buckets[bucket];
			total->buckets[bucket] += (uint64_t)sign * count;
			total->count += (uint64_t)sign * count;
		}
	}
}

static json_t *latency(const struct readings *readings, const char *name)
{
	static struct til_histogram interval;

	memset(&interval, 0, sizeof(interval));
	add_latencies(&interval, readings->after, name, 1);
	add_latencies(&interval, readings->before, name, -1);
	if (!interval.count)
		return json_null();
	return json_pack("{sIsIsI}", "p50", (json_int_t)til_histogram_quantile(&interval, 0.5), "p99",
	                 (json_int_t)til_histogram_quantile(&interval, 0.99), "p99.9",
	                 (json_int_t)til_histogram_quantile(&interval, 0.999));
}

/* The percentiles of the histogram @name, with the largest of the gauges @longest_name and its activity. */
static json_t *stalls(const struct readings *readings, const char *name, const char *longest_name)
{
	const struct til_figure *figure, *longest = NULL;
	json_t *report = latency(readings, name);

	for (size_t i = 0; (figure = til_figures_at(readings->after, i)); i++)
		if (!strcmp(figure->name, longest_name) && (!longest || figure->value > longest->value))
			longest = figure;
	if (longest && json_is_object(report)) {
		json_object_set_new(report, "longest", json_integer((json_int_t)(longest->value * 1e9)));
		json_object_set_new(report, "longest_activity", printable(label_of(longest, "activity")));
	}
	return report;
}

static json_t *tables(const struct readings *readings)
{
	json_t *bytes = group(readings->after, "ps_table_bytes", "table", false);
	json_t *rows = group(readings->after, "ps_table_rows", "table", false);
	json_t *evictions = group(readings->after, "ps_table_evictions_total", "table", false);
	json_t *steps = group(readings->after, "ps_table_steps_total", "table", true);
	json_t *earlier = group(readings->before, "ps_table_steps_total", "table", true);
	json_t *list = json_array(), *size;
	const char *name;

	json_object_foreach (bytes, name, size)
		json_array_append_new(list,
		                      json_pack("{sssIsIsIsfsI}", "name", name, "bytes",
		                                (json_int_t)json_real_value(size), "rows", (json_int_t)at(rows, name),
		                                "steps", (json_int_t)at(steps, name), "steps_per_second",
		                                growth(at(earlier, name), at(steps, name)) / readings->seconds,
		                                "evictions", (json_int_t)at(evictions, name)));
	json_decref(bytes);
	json_decref(rows);
	json_decref(evictions);
	json_decref(steps);
	json_decref(earlier);
	return list;
}

static json_t *rank_or_null(double rank)
{
	return rank < 0 ? json_null() : json_integer((json_int_t)rank);
}

static const char *backup_state_name(double state)
{
	static const char *const names[] = {"none", "preparing", "copying", "current"};

	return state >= 0 && state < 4 ? names[(int)state] : "unknown";
}

/* The shards whose primary this process is. Only a job with replicas reports them. */
static json_t *shards(const struct til_figures *figures)
{
	json_t *primaries = group(figures, "ps_shard_primary", "shard", false);
	json_t *backups = group(figures, "ps_shard_backup", "shard", false);
	json_t *states = group(figures, "ps_shard_backup_state", "shard", false);
	json_t *bytes = group(figures, "ps_shard_lag_bytes", "shard", false);
	json_t *seconds = group(figures, "ps_shard_lag_seconds", "shard", false);
	json_t *list = json_array(), *primary;
	const char *shard;

	json_object_foreach (primaries, shard, primary)
		json_array_append_new(list, json_pack("{sIsososssIsf}", "shard", (json_int_t)strtoll(shard, NULL, 10),
		                                      "primary", rank_or_null(json_real_value(primary)), "backup",
		                                      rank_or_null(at(backups, shard)), "backup_state",
		                                      backup_state_name(at(states, shard)), "lag_bytes",
		                                      (json_int_t)at(bytes, shard), "lag_seconds", at(seconds, shard)));
	json_decref(primaries);
	json_decref(backups);
	json_decref(states);
	json_decref(bytes);
	json_decref(seconds);
	return list;
}

static json_t *slowest_worker(const struct readings *readings)
{
	json_t *before = group(readings->before, "ps_worker_last_total", "worker", false);
	json_t *after = group(readings->after, "ps_worker_last_total", "worker", false), *count;
	const char *worker, *slowest = NULL;
	double most = 0, all = 0;

	json_object_foreach (after, worker, count) {
		double rounds = growth(at(before, worker), json_real_value(count));

		all += rounds;
		if (rounds > most) {
			most = rounds;
			slowest = worker;
		}
	}
	json_t *report =
	        slowest ? json_pack("{sIsf}", "rank", (json_int_t)strtoll(slowest, NULL, 10), "share", most / all)
	                : json_null();

	json_decref(before);
	json_decref(after);
	return report;
}

/* Every counter that has moved, summed over lcores and ports. Links and queue pairs only repeat the lcores' sums. */
static json_t *counters(const struct til_figures *figures)
{
	const struct til_figure *figure;
	json_t *totals = json_object();

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++) {
		if (!figure->count || !strncmp(figure->name, "qp_", 3) || !strncmp(figure->name, "link_", 5))
			continue;
		uint64_t so_far = (uint64_t)json_integer_value(json_object_get(totals, figure->name));

		json_object_set_new(totals, figure->name, json_integer((json_int_t)(so_far + figure->count)));
	}
	return totals;
}

/* Frames lost to a fault or to overload. A shared link also shows its neighbours' traffic, which is no loss. */
static double drops(const struct til_figures *figures)
{
	static const char *const harmless[] = {"stack_drop_other_protocol_total", "stack_drop_wrong_address_total",
	                                       "stack_drop_wrong_vlan_total"};
	double total = sum(figures, "port_rx_missed_total") + sum(figures, "port_rx_nombuf_total") +
	               sum(figures, "lcore_hand_off_drops_total") + sum(figures, "port_tx_errors_total") +
	               sum(figures, "stack_rx_icrc_encapsulated_total");
	const struct til_figure *figure;

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++)
		if (!strncmp(figure->name, "stack_drop_", strlen("stack_drop_")))
			total += figure->value;
	for (size_t i = 0; i < sizeof(harmless) / sizeof(harmless[0]); i++)
		total -= sum(figures, harmless[i]);
	return total;
}

/* Null unless the process serves checkpoints. Its number is 0 until there is one. */
static json_t *served_checkpoint(const struct til_figures *figures)
{
	const struct til_figure *figure;

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++)
		if (!strcmp(figure->name, "ps_served_checkpoint"))
			return json_pack("{sIsI}", "number", (json_int_t)figure->value, "step",
			                 (json_int_t)sum(figures, "ps_served_checkpoint_step"));
	return json_null();
}

static json_t *address(const struct til_figures *figures)
{
	const struct til_figure *figure;

	for (size_t i = 0; (figure = til_figures_at(figures, i)); i++)
		if (!strcmp(figure->name, "process_info"))
			return printable(label_of(figure, "address"));
	return json_string("");
}

json_t *top_report(const struct til_process *process, const struct til_figures *before, const struct til_figures *after,
                   double seconds)
{
	static const char *const rates[][2] = {
	        {"requests_per_second", "ps_requests_total"},
	        {"reader_pulls_per_second", "ps_reader_pulls_total"},
	        {"pushed_bytes_per_second", "ps_pushed_bytes_total"},
	        {"pulled_bytes_per_second", "ps_pulled_bytes_total"},
	        {"rx_frames_per_second", "port_rx_packets_total"},
	        {"tx_frames_per_second", "port_tx_packets_total"},
	        {"rx_bytes_per_second", "port_rx_bytes_total"},
	        {"tx_bytes_per_second", "port_tx_bytes_total"},
	        {"retransmissions_per_second", "stack_roce_adp_retrans_total"},
	};
	struct readings readings = {before, after, seconds};
	json_t *report = json_pack("{sisssosf}", "pid", process->pid, "name", process->name, "address", address(after),
	                           "seconds", seconds);

	for (size_t i = 0; i < sizeof(rates) / sizeof(rates[0]); i++)
		json_object_set_new(report, rates[i][0], rate(&readings, rates[i][1]));
	json_object_set_new(report, "drops_per_second", json_real(growth(drops(before), drops(after)) / seconds));
	json_object_set_new(report, "latency_ns", latency(&readings, "ps_request_latency"));
	json_object_set_new(report, "passes_ns", stalls(&readings, "lcore_pass", "lcore_longest_pass_seconds"));
	json_object_set_new(report, "gaps_ns", stalls(&readings, "lcore_gap", "lcore_longest_gap_seconds"));
	json_object_set_new(report, "tables", tables(&readings));
	json_object_set_new(report, "shards", shards(after));
	json_object_set_new(report, "slowest_worker", slowest_worker(&readings));
	json_object_set_new(report, "waiting_for_job", json_boolean(sum(after, "ps_waiting_for_job") > 0));
	json_object_set_new(report, "served_checkpoint", served_checkpoint(after));
	json_object_set_new(report, "readers", json_integer((json_int_t)sum(after, "ps_readers")));
	json_object_set_new(report, "counters", counters(after));
	return report;
}

json_t *top_error_report(const struct til_process *process, const char *why)
{
	return json_pack("{sissso}", "pid", process->pid, "name", process->name, "error", printable(why));
}
