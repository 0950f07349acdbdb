#include "cases.h"
#include "systems/systems.h"
#include "workloads/workloads.h"

#include <string.h>

#define SERVERS "tillite zeromq tcp link"
#define COLLECTIVES "tillite gloo mpi mpi-shm"
#define TORCH_COLLECTIVE                                                                                               \
	&python_workload, "tillite gloo", 4 * MiB, .round_ms = 40, .rounds = 11, .workers = 2, .no_server = true
#define NETWORK(mtu) .veth_mtu = (mtu), .unprivileged = true
#define LOSES_ONE_OF(count) .servers = (count), .own_job = true, .any_distance = true
#define PROGRAMS .round_ms = 200, .rounds = 5, .own_job = true, .any_distance = true

/* The machine's speed drifts from second to second, so many short rounds give steadier ratios than a few long ones. */
const struct bench_case bench_cases[] = {
        {"latency", "64B", &latency_workload, SERVERS " jitter", .round_ms = 112, .rounds = 45, .trials = 3},
        {"rate", "64B", &rate_workload, SERVERS " link-packed", .round_ms = 50, .rounds = 31, .trials = 3},
        {"load", "8-workers", &load_workload, "tillite zeromq tcp", .round_ms = 240, .rounds = 21,
         .workers_in_process = 8},

        {"dense", "4MiB", &push_workload, SERVERS, 4 * MiB, .round_ms = 15, .rounds = 31, .trials = 3},
        {"dense", "resnet50", &resnet50_workload, SERVERS, .round_ms = 1, .rounds = 31, .trials = 3},
        {"dense", "vgg16", &vgg16_workload, SERVERS, .round_ms = 1, .rounds = 5, .trials = 1},

        {"sizes", "4KiB", &push_workload, SERVERS, 4 * KiB, .round_ms = 20, .rounds = 11, .trials = 3},
        {"sizes", "64KiB", &push_workload, SERVERS, 64 * KiB, .round_ms = 20, .rounds = 11, .trials = 3},
        {"sizes", "512KiB", &push_workload, SERVERS, 512 * KiB, .round_ms = 20, .rounds = 11, .trials = 3},
        {"sizes", "32MiB", &push_workload, SERVERS, 32 * MiB, .round_ms = 20, .rounds = 11, .trials = 3},

        {"sparse", "1024x16", &sparse_workload, "tillite zeromq tcp", 10000000, .round_ms = 100, .rounds = 11,
         .trials = 3},
        {"sparse", "10M-rows", &growth_workload, "tillite", 10000000, .checkpoints = true, .any_distance = true},
        {"sparse", "10M-resumed", &resumed_workload, "tillite", 10000000, .elastic = true, .checkpoints = true,
         .resumes = true, .any_distance = true},
        {"sparse", "100M-requests", &endurance_workload, "tillite", 100000000, .any_distance = true},

        {"mixed", "64B", &mixed_workload, "tillite zeromq tcp", 4 * MiB, .round_ms = 100, .rounds = 63, .trials = 3},

        {"allreduce", "4KiB", &allreduce_workload, COLLECTIVES, 4 * KiB, .round_ms = 20, .rounds = 21, .trials = 3,
         .workers = 2, .no_server = true},
        {"allreduce", "256KiB", &allreduce_workload, COLLECTIVES, 256 * KiB, .round_ms = 20, .rounds = 21, .trials = 3,
         .workers = 2, .no_server = true},
        {"allreduce", "4MiB", &allreduce_workload, COLLECTIVES, 4 * MiB, .round_ms = 40, .rounds = 21, .trials = 3,
         .workers = 2, .no_server = true},
        {"allreduce", "64MiB", &allreduce_workload, COLLECTIVES, 64 * MiB, .round_ms = 100, .rounds = 7, .trials = 3,
         .workers = 2, .no_server = true},

        {"collectives", "reduce-scatter", TORCH_COLLECTIVE},
        {"collectives", "allgather", TORCH_COLLECTIVE},
        {"collectives", "alltoall", TORCH_COLLECTIVE},
        {"collectives", "broadcast", TORCH_COLLECTIVE},
        {"collectives", "reduce-scatter@1500", TORCH_COLLECTIVE, NETWORK(1500)},
        {"collectives", "allgather@1500", TORCH_COLLECTIVE, NETWORK(1500)},
        {"collectives", "alltoall@1500", TORCH_COLLECTIVE, NETWORK(1500)},
        {"collectives", "broadcast@1500", TORCH_COLLECTIVE, NETWORK(1500)},

        {"train", "ddp", &python_workload, "tillite gloo", .round_ms = 600, .rounds = 9, .workers = 2,
         .no_server = true},

        {"recommender", "26-tables", &python_workload, "tillite gloo fused", 1000000, .round_ms = 300, .rounds = 9,
         .workers = 2, .no_server = true, .any_distance = true, NETWORK(1500)},
        {"recommender", "lookup", &lookup_workload, "tillite redis", 10000000, .round_ms = 200, .rounds = 3,
         .trials = 1, .variant = &reader_system, .any_distance = true, NETWORK(1500)},
        {"recommender", "lookup-reloading", &reloading_workload, "tillite", 10000000, .round_ms = 200, .rounds = 3,
         .variant = &reader_system, .reloads = true, .any_distance = true, .beside_previous = true, NETWORK(1500)},

        {"interfaces", "64B", &round_trip_workload, "tillite python ps-lite", .round_ms = 60, .rounds = 21},

        {"network", "64B", &round_trip_workload, "tillite zeromq tcp", .round_ms = 30, .rounds = 21, .trials = 3,
         NETWORK(1500)},
        {"network", "4MiB@1500", &push_workload, "tillite tcp link", 4 * MiB, .round_ms = 30, .rounds = 21, .trials = 3,
         .variant = &udp_link_system, NETWORK(1500)},
        {"network", "4MiB@4200", &push_workload, "tillite tcp link", 4 * MiB, .round_ms = 30, .rounds = 21, .trials = 3,
         .variant = &udp_link_system, NETWORK(4200)},
        {"network", "allreduce-64KiB", &python_workload, "tillite gloo", 64 * KiB, .round_ms = 30, .rounds = 15,
         .workers = 2, .no_server = true, NETWORK(1500)},
        {"network", "allreduce-4MiB", &python_workload, "tillite gloo", 4 * MiB, .round_ms = 50, .rounds = 15,
         .workers = 2, .no_server = true, NETWORK(1500)},
        {"network", "allreduce-25MiB", &python_workload, "tillite gloo", 25 * MiB, .round_ms = 120, .rounds = 11,
         .workers = 2, .no_server = true, NETWORK(1500)},
        {"network", "ddp", &python_workload, "tillite gloo", .round_ms = 300, .rounds = 9, .workers = 2,
         .no_server = true, NETWORK(1500)},

        {"verbs", "ib_send_lat", &send_lat_workload, "tillite native tcp", PROGRAMS},
        {"verbs", "ib_write_lat", &write_lat_workload, "tillite native tcp-blocking", PROGRAMS},
        {"verbs", "ib_write_bw", &write_bw_workload, "tillite native", 64 * KiB, PROGRAMS},
        {"verbs", "ucx-tag_lat", &tag_lat_workload, "tillite tcp", PROGRAMS},
        {"verbs", "ucx-tag_bw", &tag_bw_workload, "tillite tcp", MiB, PROGRAMS},

        {"veth", "64B", &round_trip_workload, "tillite tcp", .round_ms = 150, .rounds = 7, .trials = 3,
         .veth_mtu = 4200},
        {"veth", "4MiB", &push_workload, "tillite tcp", 4 * MiB, .round_ms = 150, .rounds = 7, .trials = 3,
         .veth_mtu = 4200},

        {"cost", "64B", &request_cost_workload, "tillite link link-packed", .round_ms = 50, .rounds = 15, .trials = 3},
        {"cost", "4MiB", &byte_cost_workload, "tillite link", 4 * MiB, .round_ms = 50, .rounds = 15, .trials = 3},
        {"cost", "128MiB", &byte_cost_workload, "tillite link", 128 * MiB, .round_ms = 50, .rounds = 9, .trials = 3},

        {"scaling", "1-worker", &rate_workload, "tillite", .round_ms = 100, .rounds = 15},
        {"scaling", "8-workers", &rate_workload, "tillite", .round_ms = 100, .rounds = 15, .workers = 8,
         .shared_cores = true, .beside_previous = true},

        {"failover", "crash", &crash_workload, "tillite", MiB, .round_ms = 200, .rounds = 9, LOSES_ONE_OF(3)},
        {"failover", "silent-host", &silent_host_workload, "tillite", MiB, .round_ms = 200, .rounds = 3,
         LOSES_ONE_OF(3)},
        {"failover", "sync-dense", &sync_round_workload, "tillite single", 4 * MiB, .round_ms = 100, .rounds = 11,
         .workers_in_process = 4, .servers = 2},
        {"failover", "64B", &push_and_pull_workload, "tillite single", .round_ms = 40, .rounds = 11, .servers = 2},
        {"failover", "4MiB", &push_workload, "tillite single", 4 * MiB, .round_ms = 40, .rounds = 11, .servers = 2},
        {"failover", "new-backup", &new_backup_workload, "tillite", 10000000, LOSES_ONE_OF(2)},

        {"footprint", "start", &start_workload, "tillite", .rounds = 5, .shared_cores = true, .own_job = true,
         .any_distance = true},
        {"footprint", "idle", &idle_workload, "tillite", 4 * MiB, .round_ms = 1000, .rounds = 3, .shared_cores = true,
         .any_distance = true},
};

const unsigned bench_case_count = COUNT_OF(bench_cases);

const struct system *system_named(const struct bench_case *bench_case, const char *name)
{
	/* These run whole programs, so their workloads do everything. */
	static const struct system ps_lite_system = {"ps-lite", .workload = &ps_lite_workload};
	static const struct system native_system = {"native"}, blocking_tcp_system = {"tcp-blocking"};
	static const struct system *const systems[] = {
	        &native_system,      &blocking_tcp_system, &tillite_system, &python_system,
	        &ps_lite_system,     &zeromq_system,       &tcp_system,     &link_system,
	        &packed_link_system, &jitter_system,       &gloo_system,    &mpi_system,
	        &mpi_shm_system,     &fused_system,        &redis_system,   &single_system,
	};

	if (bench_case->variant && !strcmp(name, bench_case->variant->name))
		return bench_case->variant;
	for (unsigned i = 0; i < COUNT_OF(systems); i++)
		if (!strcmp(name, systems[i]->name))
			return systems[i];
	return NULL;
}
