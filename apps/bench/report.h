/* Where the rows go: a table or JSON lines on standard output, and perhaps a file. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include "bench.h"

struct figure {
	double value; /* NAN if it was not measured. */
	unsigned rounds;
};

/* @save_path may be NULL. It gets the JSON lines, with the machine and the targets as well. */
int report_open(bool json, const char *save_path);
void report_begin_suite(const char *suite);
struct figure report_figure(const char *suite, const char *case_name, const char *system, const char *metric);
void report_target(const char *target, const char *wanted, double measured, bool met);
/* Fails if any result was wrong or could not be written. */
int report_close(void);

/* Judge every target whose figures were measured. */
void targets_judge(void);

#endif
