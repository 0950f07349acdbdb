/* The scheduler and the servers of a case that sets `servers`. They are the worker's children, so it can kill one. */
#ifndef BENCH_CLUSTER_H
#define BENCH_CLUSTER_H

#include <sys/types.h>

#define MAX_SERVERS 3

/* The environment must describe the job. */
void cluster_start(void);
/* Start a server in the place of one that was killed. */
void cluster_start_server(unsigned rank);
pid_t cluster_server(unsigned rank);
/* Returns once the server has gone. */
void cluster_kill_server(unsigned rank);
/* Call it after the workers have left. Every process that was not killed must succeed. */
void cluster_end(void);

#endif
