/* Checking a worker's request for a collective: that it is well formed, and agrees with the other workers' requests. */
#include "server/collective.h"

#include <inttypes.h>

static bool may_join(struct ps_exchange *exchange, const struct ps_collective *collective,
                     const struct ps_collective_extension *shape)
{
	const struct ps_collective_extension *first = &collective->shape;
	uint32_t rank = exchange->connection->rank;
	char text[TIL_ERROR_MAX];

	if (memcmp(&shape->call, &first->call, sizeof(shape->call))) {
		ps_describe_mismatch(text, collective->number, &first->call, collective->first_rank, &shape->call,
		                     rank);
		ps_exchange_fail(exchange, -ECONNABORTED, "%s", text);
	} else if (shape->share_bytes != first->share_bytes || shape->parties != first->parties ||
	           (!ps_call_reduces(&shape->call) &&
	            exchange->header.bytes > first->share_bytes - collective->promised)) {
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent the wrong share of a collective", rank);
	} else if (((const bool *)collective->has_joined.data)[shape->party]) {
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent collective %u twice", rank, collective->number + 1);
	}
	return !exchange->reply.status;
}

static bool lies_within(uint64_t at, uint64_t bytes, uint64_t whole)
{
	return at <= whole && bytes <= whole - at;
}

static bool is_well_formed(const struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	const struct ps_collective_call *call = &shape->call;

	if (call->kind > PS_PAIR || shape->parties > ps_options_of(exchange)->worker_count ||
	    shape->party >= shape->parties ||
	    !lies_within(shape->body_at, exchange->header.bytes, shape->share_bytes) ||
	    !lies_within(shape->reply_at, shape->reply_bytes, shape->share_bytes))
		return false;
	if (!ps_call_reduces(call))
		return !call->type && !call->reduction;
	return !ps_check_reduction(call->type, call->reduction) && shape->divisor &&
	       shape->divisor <= ps_options_of(exchange)->worker_count &&
	       exchange->header.bytes == shape->share_bytes &&
	       shape->share_bytes % ps_type_size(ps_call_wire_type(call)) == 0;
}

void ps_collective_answer_again(struct ps_exchange *exchange, const void *extension, struct ps_call *result)
{
	struct ps_collective_extension shape;

	memcpy(&shape, extension, sizeof(shape));
	if (lies_within(shape.reply_at, shape.reply_bytes, ps_tensor_bytes(result).bytes))
		ps_tensor_answer(exchange, result, shape.reply_at, shape.reply_bytes);
	else
		ps_exchange_fail(exchange, -EPROTO, "worker %u repeated a collective, and not as it was",
		                 exchange->connection->rank);
}

void ps_collective_begin(struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	const struct ps_shard_options *options = ps_options_of(exchange);
	uint32_t rank = exchange->connection->rank;
	struct ps_collective *collective;

	if (rank >= options->worker_count || (!shape->cancels && !is_well_formed(exchange, shape)))
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent a collective that is malformed or not its own",
		                 rank);
	else if (shape->cancels)
		ps_collective_cancel(exchange, shape);
	else if (shape->share_bytes > options->message_max || !(collective = ps_collective_open(exchange, shape)))
		ps_exchange_fail(exchange, -ECONNABORTED,
		                 "the server has no memory for %" PRIu64 " bytes of a collective", shape->share_bytes);
	else if (may_join(exchange, collective, shape))
		ps_collective_join(exchange, collective, shape);
}
