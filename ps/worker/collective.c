/* Collectives: each shard takes its share from the workers that supply it, and answers everyone with the result. */
#include "worker/state.h"

/* The offset of this worker's values in the result. */
static uint64_t own_start_of(const struct ps_collective_extension *shape, const struct ps_worker_options *options)
{
	return shape->kind == PS_ALLGATHER ? options->rank * (shape->length / options->worker_count) : 0;
}

static int issue_collective(struct til_ps_request *request)
{
	const struct ps_worker_options *options = &request->worker->options;
	const struct ps_collective_extension *shape = &request->collective;
	size_t size = ps_collective_element_size(shape);
	uint64_t own_start = own_start_of(shape, options);
	uint32_t number = shape->length ? request->worker->collectives++ : 0;

	for (uint32_t i = 0; i < options->shard_count; i++) {
		uint32_t shard = (number % options->shard_count + i) % options->shard_count;
		struct ps_range share = ps_collective_range(shape, number, shard, options->shard_count);
		struct ps_range supply = ps_collective_supply(shape, share, options->rank, options->worker_count);
		struct ps_subrequest *sub;

		if (share.begin == share.end)
			break;
		sub = ps_subrequest_create(request, shard, PS_OP_COLLECTIVE, number);
		if (!sub)
			return -ENOMEM;
		sub->header.bytes = (supply.end - supply.begin) * size;
		if (sub->header.bytes)
			sub->body[0] = (struct til_ps_part){
			        (uint8_t *)request->values + (supply.begin - own_start) * size, sub->header.bytes};
		if (request->result) {
			sub->header.flags = PS_FLAG_PULL;
			ps_subrequest_set_result(sub, (uint8_t *)request->result + share.begin * size,
			                         (share.end - share.begin) * size);
		}
		ps_subrequest_add_extension(sub, shape, sizeof(*shape));
		ps_subrequest_send(sub);
	}
	return 0;
}

int ps_prepare_collective(struct til_ps_request *request, const struct ps_collective_extension *shape,
                          const void *values, void *result)
{
	static const struct ps_request_kind kind = {"a collective", issue_collective};
	const struct ps_worker_options *options = &request->worker->options;
	uint64_t bytes = shape->length * ps_collective_element_size(shape);

	if (options->rank >= options->worker_count)
		return til_fail(-EPERM, "worker %u joined a running job, so it has no part in collectives",
		                options->rank);
	request->kind = &kind;
	request->collective = *shape;
	request->values = values;
	request->result = result;
	request->pushed_bytes = !values ? 0 : shape->kind == PS_ALLGATHER ? bytes / options->worker_count : bytes;
	request->pulled_bytes = result ? bytes : 0;
	/* In place is safe only at the same offset: a shard's reply then overwrites values that it has received. */
	if (ps_overlap(values, request->pushed_bytes, result, request->pulled_bytes) &&
	    (uintptr_t)values != (uintptr_t)result + own_start_of(shape, options))
		return til_fail(-EINVAL,
		                "a collective's values must lie apart from its result, or at their own place in it");
	return 0;
}
