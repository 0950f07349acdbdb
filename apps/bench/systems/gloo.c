/* Gloo over TCP, with tillite's vector sum, in whichever of its ways is fastest. */
#include "store/reduce.h"
#include "systems/gloo_pair.h"
#include "systems/systems.h"

static void add(float *sum, const float *more, size_t count)
{
	ps_reduce(sum, more, count, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM);
}

static void meet(void)
{
	node_check(gloo_pair_connect(node.folder, node.rank, add));
}

static void allreduce(float *values, size_t count)
{
	node_check(gloo_pair_allreduce(node.tuning, values, count));
}

const struct system gloo_system = {"gloo", .tunings = GLOO_WAYS, .connect = meet, .allreduce = allreduce};
