#ifndef BENCH_NODE_MAIN_H
#define BENCH_NODE_MAIN_H

/* `tillite-bench --node`, which the harness starts with BENCH_* variables. Returns the exit status. */
int node_main(char **argv);

#endif
