/* One system's processes for one case. They stand stopped between rounds, so that systems can take turns. */
#ifndef BENCH_SESSION_H
#define BENCH_SESSION_H

#include "case.h"

#include <signal.h>

#define MAX_METRICS 24

struct session;

struct round {
	struct metric {
		char name[32];
		char unit[16];
		double value; /* The sum over the workers that report it. */
	} metrics[MAX_METRICS];
	unsigned metric_count;
	uint64_t wrong;
};

/* Set by a signal handler to end every wait with -EINTR. */
extern volatile sig_atomic_t session_interrupted;

int session_start(const struct bench_case *bench_case, const struct system *system, const int cpus[2],
                  struct session **started);
int session_round(struct session *session, uint64_t duration_ns, unsigned tuning, struct round *round);
/* Add the latest round's times to @pool, if its worker shared any. */
void session_pool_times(const struct session *session, struct til_histogram *pool);
/* Leaves no process and no file. */
void session_end(struct session *session);

#endif
