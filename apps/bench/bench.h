/* What a suite sees of tillite-bench: the user's choices, and the report. */
#ifndef BENCH_H
#define BENCH_H

#include <tillite/base.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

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

/* Whether --case and --system let it run. A NULL @system asks about the case alone. */
bool bench_wants(const char *case_name, const char *system);
/* --short: a rough figure, quickly. */
bool bench_is_short(void);
/* --case or --system. */
bool bench_is_narrowed(void);
void bench_report(const struct bench_row *row);
/* Sorts @values, of which there is at least one. */
double bench_median(double *values, unsigned count);
/* Fill in @row's value and spread from @values, which get sorted, and report it. */
void bench_report_rounds(struct bench_row row, double *values, unsigned count);

/* Suites that run in this process. Each returns 0, or a til_fail() error. */
int bench_scaling(void);
int bench_loss(void);

#endif
