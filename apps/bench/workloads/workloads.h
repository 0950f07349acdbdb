#ifndef BENCH_WORKLOADS_H
#define BENCH_WORKLOADS_H

#include "tables.h"

/* Small requests in flight at once, each on a table of its own. */
#define SMALL_SLOTS 64

extern const struct workload latency_workload, round_trip_workload, rate_workload, request_cost_workload, load_workload;
extern const struct workload push_workload, resnet50_workload, vgg16_workload, byte_cost_workload, mixed_workload;
extern const struct workload sparse_workload, growth_workload, resumed_workload, endurance_workload, allreduce_workload;
extern const struct workload start_workload, idle_workload, python_workload, ps_lite_workload;
extern const struct workload send_lat_workload, write_lat_workload, write_bw_workload, tag_lat_workload,
        tag_bw_workload;
extern const struct workload lookup_workload, reloading_workload;
extern const struct workload crash_workload, silent_host_workload, sync_round_workload, push_and_pull_workload,
        new_backup_workload;

/* 64-byte push-pulls, which use the first SMALL_SLOTS tables. */

unsigned small_tables(struct til_ps_table_options *tables);
/*
 * Start requests at a fixed rate however many are outstanding, and time each from when it should have started.
 * @meanwhile, unless NULL, keeps other traffic going, makes the requests urgent, and ends the run early by returning
 * false.
 */
const struct til_histogram *small_open_loop(uint64_t duration_ns, bool (*meanwhile)(void));

/* Pushes of one tensor of the case's size. */

unsigned one_table(struct til_ps_table_options *tables);
void make_tensors(void);
double push_gigabits(uint64_t duration_ns);

/* Run `tillite run ARGUMENTS` on both cores to its end, and give what it printed. */
const char *run_job(const char **argv);
/* The whole program of the job whose start is timed. */
int first_request_main(void);

#endif
