/* Where the rows go: a table or JSON lines on standard output, and perhaps a file. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include "bench.h"

/* One figure. The strings are copied. */
struct bench_row {
	const char *case_name;
	const char *system;
	const char *metric;
	const char *unit;
	double value;    /* The median of the rounds. */
	unsigned rounds; /* 0 for a figure that is exact or taken once, which needs no spread. */
	double low;
	double high;
	uint64_t wrong; /* Results that failed their check. */
	bool simulated;
};

struct figure {
	double value; /* NAN if it was not measured. */
	unsigned rounds;
};

/* @save_path may be NULL. It gets the JSON lines, with the machine and the targets as well. */
int report_open(bool json, const char *save_path);
void report_begin_suite(const char *suite);
void bench_report(const struct bench_row *row);
/* Sorts @values, of which there is at least one. */
double bench_median(double *values, unsigned count);
/* Fill in @row's value and spread from @values, which get sorted, and report it. */
void bench_report_rounds(struct bench_row row, double *values, unsigned count);
/* Look up a figure that has been reported. */
struct figure report_figure(const char *suite, const char *case_name, const char *system, const char *metric);
void report_target(const char *target, const char *wanted, double measured, bool met);
/* Fails if any result was wrong or could not be written. */
int report_close(void);

#endif
