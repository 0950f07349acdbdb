/* The public calls for groups, collectives and named tensors. */
#include "node/node.h"

/* The `compress` setting spares smaller reductions, which are losses and counts rather than gradients. */
#define FEWEST_COMPRESSED 1024u

static struct til_ps *node_of(const struct til_ps_group *group)
{
	return group ? ps_group_host(group) : NULL;
}

int til_ps_group_open(struct til_ps *ps, const int *ranks, int count, const char *name, struct til_ps_group **group)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	if (status)
		return status;
	if (!group)
		return til_fail(-EINVAL, "til_ps_group_open() needs somewhere to put the handle");
	til_progress_lock(ps->loops->progress);
	status = ps_group_open(ps->loops->worker, ranks, count, name, group);
	til_progress_unlock(ps->loops->progress);
	return status;
}

int til_ps_group_close(struct til_ps_group *group)
{
	struct til_ps *ps = node_of(group);
	int status = ps ? ps_node_check(ps, TIL_PS_WORKER) : 0;

	if (status || !ps)
		return status;
	til_progress_lock(ps->loops->progress);
	ps_group_close(group);
	til_progress_unlock(ps->loops->progress);
	return 0;
}

static int start(struct til_ps *ps, struct til_ps_group *group, struct ps_collective_arguments *arguments,
                 const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(ps, &request);

	return status ? status : ps_node_launch(request, ps_prepare_collective(request, group, arguments), how, handle);
}

static int start_reduction(struct til_ps *ps, struct til_ps_group *group, struct ps_collective_arguments *arguments,
                           const struct til_ps_how *how, struct til_ps_request **handle)
{
	if (ps && ps->compresses && arguments->type == TIL_PS_FLOAT32 && arguments->reduction <= TIL_PS_REDUCE_MEAN &&
	    arguments->count >= FEWEST_COMPRESSED)
		arguments->type = TIL_PS_FLOAT32_AS_BFLOAT16;
	return start(ps, group, arguments, how, handle);
}

#define ARGUMENTS(...) (&(struct ps_collective_arguments){__VA_ARGS__})

int til_ps_allreduce(struct til_ps *ps, const void *values, void *result, size_t count, enum til_ps_type type,
                     enum til_ps_reduction reduction, const struct til_ps_how *how, struct til_ps_request **request)
{
	return start_reduction(ps, NULL, ARGUMENTS(PS_ALLREDUCE, values, result, count, type, reduction), how, request);
}

int til_ps_broadcast(struct til_ps *ps, void *data, size_t bytes, int root, const struct til_ps_how *how,
                     struct til_ps_request **request)
{
	return start(ps, NULL, ARGUMENTS(PS_BROADCAST, data, data, bytes, .root = root), how, request);
}

int til_ps_allgather(struct til_ps *ps, const void *data, size_t bytes, void *result, const struct til_ps_how *how,
                     struct til_ps_request **request)
{
	return start(ps, NULL, ARGUMENTS(PS_ALLGATHER, data, result, bytes), how, request);
}

int til_ps_group_allreduce(struct til_ps_group *group, const void *values, void *result, size_t count,
                           enum til_ps_type type, enum til_ps_reduction reduction, const struct til_ps_how *how,
                           struct til_ps_request **request)
{
	return start_reduction(node_of(group), group, ARGUMENTS(PS_ALLREDUCE, values, result, count, type, reduction),
	                       how, request);
}

int til_ps_group_reduce(struct til_ps_group *group, const void *values, void *result, size_t count,
                        enum til_ps_type type, enum til_ps_reduction reduction, int root, const struct til_ps_how *how,
                        struct til_ps_request **request)
{
	return start_reduction(node_of(group), group,
	                       ARGUMENTS(PS_REDUCE, values, result, count, type, reduction, root), how, request);
}

int til_ps_group_reduce_scatter(struct til_ps_group *group, const void *values, void *result, size_t count,
                                enum til_ps_type type, enum til_ps_reduction reduction, const struct til_ps_how *how,
                                struct til_ps_request **request)
{
	return start_reduction(node_of(group), group,
	                       ARGUMENTS(PS_REDUCE_SCATTER, values, result, count, type, reduction), how, request);
}

int til_ps_group_broadcast(struct til_ps_group *group, void *data, size_t bytes, int root, const struct til_ps_how *how,
                           struct til_ps_request **request)
{
	return start(node_of(group), group, ARGUMENTS(PS_BROADCAST, data, data, bytes, .root = root), how, request);
}

int til_ps_group_allgather(struct til_ps_group *group, const void *data, size_t bytes, void *result,
                           const struct til_ps_how *how, struct til_ps_request **request)
{
	return start(node_of(group), group, ARGUMENTS(PS_ALLGATHER, data, result, bytes), how, request);
}

int til_ps_group_gather(struct til_ps_group *group, const void *data, size_t bytes, void *result, int root,
                        const struct til_ps_how *how, struct til_ps_request **request)
{
	return start(node_of(group), group, ARGUMENTS(PS_GATHER, data, result, bytes, .root = root), how, request);
}

int til_ps_group_scatter(struct til_ps_group *group, const void *data, size_t bytes, void *result, int root,
                         const struct til_ps_how *how, struct til_ps_request **request)
{
	return start(node_of(group), group, ARGUMENTS(PS_SCATTER, data, result, bytes, .root = root), how, request);
}

int til_ps_group_alltoall(struct til_ps_group *group, const void *data, const size_t *send_bytes, void *result,
                          const size_t *receive_bytes, const struct til_ps_how *how, struct til_ps_request **request)
{
	return start(node_of(group), group,
	             ARGUMENTS(PS_ALLTOALL, data, result, .send_bytes = send_bytes, .receive_bytes = receive_bytes),
	             how, request);
}

int til_ps_group_barrier(struct til_ps_group *group, const struct til_ps_how *how, struct til_ps_request **request)
{
	return start(node_of(group), group, ARGUMENTS(PS_GROUP_BARRIER), how, request);
}

int til_ps_group_send(struct til_ps_group *group, int to, int tag, const void *data, size_t bytes,
                      const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(node_of(group), &request);

	return status ? status
	              : ps_node_launch(request, ps_prepare_group_send(request, group, to, tag, data, bytes), how,
	                               handle);
}

int til_ps_group_receive(struct til_ps_group *group, int from, int tag, void *data, size_t bytes, int *sender,
                         const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(node_of(group), &request);

	return status ? status
	              : ps_node_launch(request,
	                               ps_prepare_group_receive(request, group, from, tag, data, bytes, sender), how,
	                               handle);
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
