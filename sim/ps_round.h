/** @file One sync round of a large job, on simulated 100 Gbit/s links with 4 MiB of switch buffer for each. */
#ifndef SIM_PS_ROUND_H
#define SIM_PS_ROUND_H

#include <stdint.h>

struct sim_round_result {
	uint64_t round_ns; /**< From the start of the pushes until every worker has the new values. */
	uint64_t bound_ns; /**< What the busiest link needs for the payload bytes alone, in both directions at once. */
	uint64_t wrong;    /**< Failed requests, and buffers without the exact sum. */
};

/** Every worker push-pulls float32 values, 64 KiB for each shard. Those from rank 63 on share a buffer. */
struct sim_round_result sim_ps_round(uint32_t workers, uint32_t shards);

#endif
