/* One system's processes for one case. They are stopped between rounds, so that another system has the cores. */
#ifndef BENCH_SESSION_H
#define BENCH_SESSION_H

#include "case.h"

#define MAX_METRICS 40

struct session;

struct round {
	struct metric {
		char name[32];
		char unit[16];
		char baseline[16]; /* Unless empty, the figure is reported under this name and not its system's. */
		double value;      /* The sum over the workers that report it. */
	} metrics[MAX_METRICS];
	unsigned metric_count;
	uint64_t wrong;
};

int session_start(const struct bench_case *bench_case, const struct system *system, const int cpus[2],
                  struct session **started);
int session_round(struct session *session, uint64_t duration_ns, unsigned tuning, struct round *round);
/* Add the latest round's times to @pool, if its worker shared any. */
void session_pool_times(const struct session *session, struct til_histogram *pool);
/* End the processes and remove their files. */
void session_end(struct session *session);

#endif
