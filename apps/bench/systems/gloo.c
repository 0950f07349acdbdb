/* Gloo over TCP, with tillite's vector sum. The harness picks the fastest of its variants. */
#include "store/reduce.h"
#include "systems/gloo_pair.h"
#include "systems/systems.h"

static void add(float *sum, const float *more, size_t count)
{
	ps_reduce(sum, more, count, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM);
}

static void connect_pair(void)
{
	node_check(gloo_pair_connect(node.folder, node.rank, add));
}

static void allreduce(float *values, size_t count)
{
	node_check(gloo_pair_allreduce(node.tuning, values, count));
}

const struct system gloo_system = {"gloo", .tunings = GLOO_VARIANTS, .connect = connect_pair, .allreduce = allreduce};
