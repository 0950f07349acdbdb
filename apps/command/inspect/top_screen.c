#include "inspect/top.h"

#include <stdio.h>

static double number(const json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

static const char *text(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

/* Three digits and a unit, in a column of @p width. @p units ends with NULL. */
static void put_scaled(int width, double value, double step, const char *const *units)
{
	char shown[32];

	for (; value >= 999.5 && units[1]; units++)
		value /= step;
	int decimals = value >= 99.95 || value == (double)(int)value ? 0 : value >= 9.995 ? 1 : 2;

	snprintf(shown, sizeof(shown), "%.*f%s", decimals, value, *units);
	printf(" %*s", width, shown);
}

static void put_amount(int width, double value)
{
	put_scaled(width, value, 1000, (const char *[]){"", "k", "M", "G", "T", NULL});
}

static void put_bytes(int width, double bytes)
{
	put_scaled(width, bytes, 1024, (const char *[]){"B", "KiB", "MiB", "GiB", "TiB", NULL});
}

static void put_time(int width, double nanoseconds)
{
	put_scaled(width, nanoseconds, 1000, (const char *[]){"ns", "us", "ms", "s", NULL});
}

static void put_latency(const json_t *latency, const char *key)
{
	if (json_object_get(latency, key))
		put_time(7, number(latency, key));
	else
		printf(" %7s", "-");
}

static void show_process(const json_t *report)
{
	const json_t *latency = json_object_get(report, "latency_ns");

	printf("%8.0f %-12s", number(report, "pid"), text(report, "name"));
	if (text(report, "error")) {
		printf(" %s\n", text(report, "error"));
		return;
	}
	if (json_is_true(json_object_get(report, "waiting_for_job"))) {
		printf(" waiting for the job's other nodes\n");
		return;
	}
	put_amount(7, number(report, "requests_per_second") + number(report, "reader_pulls_per_second"));
	put_latency(latency, "p50");
	put_latency(latency, "p99");
	put_latency(latency, "p99.9");
	put_amount(8, 8 * number(report, "rx_bytes_per_second"));
	put_amount(8, 8 * number(report, "tx_bytes_per_second"));
	put_amount(8, number(report, "rx_frames_per_second") + number(report, "tx_frames_per_second"));
	put_amount(8, number(report, "retransmissions_per_second"));
	put_amount(7, number(report, "drops_per_second"));
	printf("  %s\n", text(report, "address"));
}

static void put_stalls(const json_t *stalls, int activity_width)
{
	const char *activity = text(stalls, "longest_activity");

	put_latency(stalls, "p50");
	put_latency(stalls, "p99.9");
	put_latency(stalls, "longest");
	printf("  %-*s", activity_width, activity ? activity : "-");
}

static void show_stalls(const json_t *report, bool *headed)
{
	const json_t *passes = json_object_get(report, "passes_ns"), *gaps = json_object_get(report, "gaps_ns");

	if (!json_is_object(passes) && !json_is_object(gaps))
		return;
	if (!*headed)
		printf("\n%8s %-11s %8s %7s %7s  %-13s %7s %7s %7s  %s\n", "PID", "NAME", "PASS p50", "p99.9",
		       "LONGEST", "SPENT ON", "GAP p50", "p99.9", "LONGEST", "SPENT ON");
	*headed = true;
	printf("%8.0f %-12s", number(report, "pid"), text(report, "name"));
	put_stalls(passes, 13);
	put_stalls(gaps, 0);
	putchar('\n');
}

static void show_tables(const json_t *report, bool *headed)
{
	const json_t *tables = json_object_get(report, "tables");

	for (size_t i = 0; i < json_array_size(tables); i++) {
		const json_t *table = json_array_get(tables, i);

		if (!*headed)
			printf("\n%8s %-12s %9s %7s %7s %7s %7s  %s\n", "PID", "NAME", "SIZE", "ROWS", "STEPS",
			       "STEPS/s", "EVICTED", "TABLE");
		*headed = true;
		printf("%8.0f %-12s", number(report, "pid"), text(report, "name"));
		put_bytes(9, number(table, "bytes"));
		put_amount(7, number(table, "rows"));
		put_amount(7, number(table, "steps"));
		put_amount(7, number(table, "steps_per_second"));
		put_amount(7, number(table, "evictions"));
		printf("  %s\n", text(table, "name"));
	}
}

static void put_server(const json_t *shard, const char *key)
{
	char name[32] = "-";

	if (json_is_integer(json_object_get(shard, key)))
		snprintf(name, sizeof(name), "server-%.0f", number(shard, key));
	printf(" %-12s", name);
}

static void show_shards(const json_t *report, bool *headed)
{
	const json_t *shards = json_object_get(report, "shards");

	for (size_t i = 0; i < json_array_size(shards); i++) {
		const json_t *shard = json_array_get(shards, i);

		if (!*headed)
			printf("\n%8s %-12s %-12s %-9s %9s %7s\n", "SHARD", "PRIMARY", "BACKUP", "STATE", "LAG",
			       "BEHIND");
		*headed = true;
		printf("%8.0f", number(shard, "shard"));
		put_server(shard, "primary");
		put_server(shard, "backup");
		printf(" %-9s", text(shard, "backup_state"));
		put_bytes(9, number(shard, "lag_bytes"));
		put_time(7, 1e9 * number(shard, "lag_seconds"));
		putchar('\n');
	}
}

static void show_slowest(const json_t *report, bool *headed)
{
	const json_t *slowest = json_object_get(report, "slowest_worker");

	if (!json_is_object(slowest))
		return;
	printf("%sslowest worker at %s: worker %.0f, last in %.0f%% of rounds\n", *headed ? "" : "\n",
	       text(report, "name"), number(slowest, "rank"), 100 * number(slowest, "share"));
	*headed = true;
}

static void show_serving(const json_t *report, bool *headed)
{
	const json_t *served = json_object_get(report, "served_checkpoint");
	double readers = number(report, "readers");

	if (!json_is_object(served) && readers == 0)
		return;
	printf("%s%s serves ", *headed ? "" : "\n", text(report, "name"));
	if (number(served, "number") > 0)
		printf("checkpoint %.0f, of step %.0f, to ", number(served, "number"), number(served, "step"));
	else if (json_is_object(served))
		printf("no checkpoint yet to ");
	printf("%.0f reader%s\n", readers, readers == 1 ? "" : "s");
	*headed = true;
}

static void show_counters(const json_t *report)
{
	json_t *counters = json_object_get(report, "counters"), *value;
	const char *name;

	printf("\n%s (pid %.0f), since it started:\n", text(report, "name"), number(report, "pid"));
	json_object_foreach (counters, name, value)
		printf("  %-44s %" JSON_INTEGER_FORMAT "\n", name, json_integer_value(value));
}

/* A section has a heading only if some process has a line in it. */
static void show_section(const json_t *reports, void (*show)(const json_t *report, bool *headed))
{
	bool headed = false;

	for (size_t i = 0; i < json_array_size(reports); i++)
		show(json_array_get(reports, i), &headed);
}

void top_show(const json_t *reports, bool with_counters)
{
	size_t count = json_array_size(reports);

	printf("%8s %-12s %7s %7s %7s %7s %8s %8s %8s %8s %7s  %s\n", "PID", "NAME", "REQ/s", "p50", "p99", "p99.9",
	       "RX bit/s", "TX bit/s", "FRAMES/s", "RESENT/s", "DROPS/s", "ADDRESS");
	for (size_t i = 0; i < count; i++)
		show_process(json_array_get(reports, i));
	show_section(reports, show_stalls);
	show_section(reports, show_tables);
	show_section(reports, show_shards);
	show_section(reports, show_slowest);
	show_section(reports, show_serving);
	for (size_t i = 0; with_counters && i < count; i++)
		show_counters(json_array_get(reports, i));
}
