/* Checking a worker's request for a collective: that it is well formed, and agrees with the other workers' requests. */
#include "server/collective.h"

#include <inttypes.h>
#include <stdio.h>

static const char *describe(const struct ps_collective_extension *shape, char text[static 96])
{
	static const char *const reductions[] = {"sum", "mean", "min", "max"};

	if (shape->kind == PS_ALLREDUCE)
		snprintf(text, 96, "an allreduce (%s) of %" PRIu64 " %s", reductions[shape->reduction], shape->length,
		         til_ps_type_name(shape->type));
	else if (shape->kind == PS_BROADCAST)
		snprintf(text, 96, "a broadcast of %" PRIu64 " bytes from worker %u", shape->length, shape->root);
	else
		snprintf(text, 96, "an allgather of %" PRIu64 " bytes in all", shape->length);
	return text;
}

static bool may_join(struct ps_exchange *exchange, const struct ps_collective *collective,
                     const struct ps_collective_extension *shape)
{
	uint32_t rank = exchange->connection->rank;
	char theirs[96], ours[96];

	if (memcmp(shape, &collective->shape, sizeof(*shape)))
		ps_exchange_fail(
		        exchange, -ECONNABORTED,
		        "collective %u is %s on worker %u but %s on worker %u; start the same ones in the same order",
		        collective->number + 1, describe(&collective->shape, theirs), collective->first_rank,
		        describe(shape, ours), rank);
	else if (((const bool *)collective->has_joined.data)[rank])
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent collective %u twice", rank, collective->number + 1);
	return !exchange->reply.status;
}

static bool is_well_formed(const struct ps_collective_extension *shape, const struct ps_shard_options *options)
{
	return shape->kind <= PS_ALLGATHER && shape->type <= TIL_PS_INT64 && shape->reduction <= TIL_PS_REDUCE_MAX &&
	       shape->root < options->worker_count && shape->length && shape->length < UINT64_C(1) << 56 &&
	       (shape->kind != PS_ALLGATHER || shape->length % options->worker_count == 0);
}

void ps_collective_begin(struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	const struct ps_shard_options *options = ps_options_of(exchange);
	uint32_t rank = exchange->connection->rank;
	int missing = exchange->connection->shard->lost_initial_member;
	struct ps_collective *collective;
	struct ps_range share, supply;
	size_t size;

	if (missing >= 0) {
		ps_collective_fail(exchange, (uint32_t)missing);
		return;
	}
	if (!is_well_formed(shape, options) || rank >= options->worker_count) {
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent a collective that is malformed or not its own",
		                 rank);
		return;
	}
	size = ps_collective_element_size(shape);
	share = ps_collective_range(shape, exchange->header.target, options->index, options->count);
	supply = ps_collective_supply(shape, share, rank, options->worker_count);
	if (share.begin == share.end || exchange->header.bytes != (supply.end - supply.begin) * size)
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent the wrong share of a collective", rank);
	else if ((share.end - share.begin) * size > options->message_max ||
	         !(collective = ps_collective_open(exchange, shape, share)))
		ps_exchange_fail(exchange, -ECONNABORTED,
		                 "the server has no memory for %" PRIu64 " bytes of a collective",
		                 (share.end - share.begin) * size);
	else if (may_join(exchange, collective, shape))
		ps_collective_join(exchange, collective, supply.begin - share.begin);
}
