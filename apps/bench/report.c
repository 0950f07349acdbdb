#include "report.h"
#include "harness/machine.h"
#include "selection.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static struct {
	bool json;
	FILE *saved;
	const char *save_path;
	const char *suite;
	bool has_heading;
	json_t *rows;
	unsigned wrong_rows;
	unsigned targets;
} report;

static void write_line(FILE *out, const json_t *object)
{
	if (!out)
		return;
	json_dumpf(object, out, JSON_REAL_PRECISION(6));
	fputc('\n', out);
	fflush(out);
}

static void save(json_t *object)
{
	write_line(report.saved, object);
	json_decref(object);
}

int report_open(bool json, const char *save_path)
{
	if (save_path && !(report.saved = fopen(save_path, "we")))
		return til_fail(-errno, "cannot write %s: %s", save_path, strerror(errno));
	report.json = json;
	report.save_path = save_path;
	report.rows = json_object();
	save(json_pack("{ss sb sb}", "machine", machine_description(), "short", selection.is_short, "narrowed",
	               bench_is_narrowed()));
	if (!json)
		printf("On %s.\n", machine_description());
	return 0;
}

void report_begin_suite(const char *suite)
{
	report.suite = suite;
	report.has_heading = false;
}

static const char *key_of(const char *suite, const char *case_name, const char *system, const char *metric)
{
	static char key[256];

	snprintf(key, sizeof(key), "%s %s %s %s", suite, case_name, system, metric);
	return key;
}

/* Three significant digits, and never an exponent. */
static const char *format_number(char text[32], double value)
{
	double size = fabs(value);

	snprintf(text, 32, "%.*f",
	         size >= 100 || value == floor(value) ? 0
	         : size >= 10                         ? 1
	         : size >= 1                          ? 2
	                                              : 3,
	         value);
	return text;
}

static void print_row(const struct bench_row *row)
{
	char value[32], low[32], high[32], spread[96] = "";

	if (!report.has_heading)
		printf("\n%-16s %-17s %-19s %10s %-10s %-30s %s\n", report.suite, "system", "metric", "value", "unit",
		       "range (rounds)", "wrong");
	report.has_heading = true;
	if (row->rounds > 1)
		snprintf(spread, sizeof(spread), "%s to %s (%u)", format_number(low, row->low),
		         format_number(high, row->high), row->rounds);
	printf("%-16s %-17s %-19s %10s %-10s %-30s %" PRIu64 "%s\n", row->case_name, row->system, row->metric,
	       format_number(value, row->value), row->unit, spread, row->wrong, row->simulated ? "  simulated" : "");
	fflush(stdout);
}

static json_t *number(double value)
{
	return isfinite(value) ? json_real(value) : json_null();
}

void bench_report(const struct bench_row *row)
{
	json_t *object = json_pack("{ss ss ss ss so ss sI si so so sb}", "suite", report.suite, "case", row->case_name,
	                           "system", row->system, "metric", row->metric, "value", number(row->value), "unit",
	                           row->unit, "wrong", (json_int_t)row->wrong, "rounds", row->rounds ? row->rounds : 1,
	                           "low", number(row->rounds ? row->low : row->value), "high",
	                           number(row->rounds ? row->high : row->value), "simulated", row->simulated);

	json_object_set_new(report.rows, key_of(report.suite, row->case_name, row->system, row->metric),
	                    json_incref(object));
	report.wrong_rows += row->wrong != 0;
	if (report.json)
		write_line(stdout, object);
	else
		print_row(row);
	save(object);
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double bench_median(double *values, unsigned count)
{
	qsort(values, count, sizeof(*values), compare_doubles);
	return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

void bench_report_rounds(struct bench_row row, double *values, unsigned count)
{
	row.value = bench_median(values, count);
	row.rounds = count;
	row.low = values[0];
	row.high = values[count - 1];
	bench_report(&row);
}

struct figure report_figure(const char *suite, const char *case_name, const char *system, const char *metric)
{
	const json_t *row = json_object_get(report.rows, key_of(suite, case_name, system, metric));
	const json_t *value = json_object_get(row, "value");

	return (struct figure){json_is_real(value) ? json_real_value(value) : NAN,
	                       (unsigned)json_integer_value(json_object_get(row, "rounds"))};
}

void report_target(const char *target, const char *wanted, double measured, bool met)
{
	char text[32];

	save(json_pack("{ss ss so sb}", "target", target, "wanted", wanted, "measured", number(measured), "met", met));
	if (report.json)
		return;
	if (!report.targets++)
		printf("\n%-76s %-14s %s\n", "target", "wanted", "measured");
	printf("%-76s %-14s %8s  %s\n", target, wanted, isnan(measured) ? "-" : format_number(text, measured),
	       met               ? "met"
	       : isnan(measured) ? "NOT MEASURED"
	                         : "MISSED");
}

int report_close(void)
{
	json_decref(report.rows);
	if (report.saved && (ferror(report.saved) | fclose(report.saved)))
		return til_fail(-EIO, "cannot write all of %s; is the disk full?", report.save_path);
	if (report.wrong_rows)
		return til_fail(-EDOM, "%u rows rest on wrong results", report.wrong_rows);
	return 0;
}
