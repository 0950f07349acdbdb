/* The public calls for collectives and named tensors. */
#include "node/node.h"

#define MOST_BYTES (UINT64_C(1) << 48)

static int start(struct til_ps *ps, const struct ps_collective_extension *shape, const void *values, void *result,
                 const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(ps, &request);

	return status ? status
	              : ps_node_launch(request, ps_prepare_collective(request, shape, values, result), how, handle);
}

static int check_buffers(const struct til_ps *ps, const void *values, const void *result, size_t count)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	if (!status && (count > MOST_BYTES / 8 || (count && (!values || !result))))
		return til_fail(-EINVAL, "a collective has a NULL buffer, or a size of %zu that no buffer has", count);
	return status;
}

int til_ps_allreduce(struct til_ps *ps, const void *values, void *result, size_t count, enum til_ps_type type,
                     enum til_ps_reduction reduction, const struct til_ps_how *how, struct til_ps_request **request)
{
	struct ps_collective_extension shape = {count, PS_ALLREDUCE, (uint8_t)type, (uint8_t)reduction};
	int status = check_buffers(ps, values, result, count);

	if (!status && ((unsigned)type > TIL_PS_INT64 || (unsigned)reduction > TIL_PS_REDUCE_MAX))
		return til_fail(-EINVAL, "an allreduce has type %d and reduction %d, and one is unknown", (int)type,
		                (int)reduction);
	return status ? status : start(ps, &shape, values, result, how, request);
}

int til_ps_broadcast(struct til_ps *ps, void *data, size_t bytes, int root, const struct til_ps_how *how,
                     struct til_ps_request **request)
{
	struct ps_collective_extension shape = {bytes, PS_BROADCAST, .root = (uint32_t)root};
	int status = check_buffers(ps, data, data, bytes);

	if (status)
		return status;
	if (root < 0 || root >= til_ps_worker_count(ps))
		return til_fail(-EINVAL, "there is no worker %d to broadcast from: ranks run from 0 to %d", root,
		                til_ps_worker_count(ps) - 1);
	if (root == til_ps_rank(ps))
		return start(ps, &shape, data, NULL, how, request);
	return start(ps, &shape, NULL, data, how, request);
}

int til_ps_allgather(struct til_ps *ps, const void *data, size_t bytes, void *result, const struct til_ps_how *how,
                     struct til_ps_request **request)
{
	struct ps_collective_extension shape = {.kind = PS_ALLGATHER};
	int status = check_buffers(ps, data, result, bytes);

	if (status)
		return status;
	shape.length = (uint64_t)bytes * ps->info->worker_count;
	return start(ps, &shape, data, result, how, request);
}

int til_ps_send(struct til_ps *ps, int to, const char *name, const void *data, size_t bytes,
                const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(ps, &request);

	return status ? status : ps_node_launch(request, ps_prepare_put(request, to, name, data, bytes), how, handle);
}

int til_ps_receive(struct til_ps *ps, int from, const char *name, void **data, size_t *bytes,
                   const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(ps, &request);

	return status ? status
	              : ps_node_launch(request, ps_prepare_take(request, from, name, data, bytes), how, handle);
}
