/*
 * A shard's share of each collective: it gathers the workers' values in a buffer and answers them all from it.
 *
 * A worker in the shard's own process may lend its memory as the buffer (see can_lend()), which saves two copies. The
 * lender's request then ends last, since the other answers may have to be sent again until they are acknowledged.
 */
#include "server/round.h"
#include "server/state.h"

#include "store/reduce.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
	BUCKETS = 256,
	MOST_SPARES = 16,
	SMALLEST_LOAN_BYTES = 64 << 10 /* Less is quicker to copy than to wait for. */
};

struct collective {
	struct ps_shard *shard;
	uint32_t number;
	struct ps_collective_extension shape;
	uint32_t first_rank;
	struct ps_range share;
	uint64_t bytes;
	uint64_t supplied; /* Of a broadcast or allgather, in bytes. */
	uint64_t offered;
	uint32_t joined;
	bool is_open;
	uint32_t references; /* One for each exchange, and one while it is open. */
	struct ps_exchange_list members;
	struct ps_exchange *lender;
	int lost_rank; /* Of the worker without which it failed, or -1. */
	struct ps_round round;
	struct ps_pages result; /* Unless the round's sum is the result. */
	struct ps_buffer has_joined;
	LIST_ENTRY(collective) link;
};

struct ps_collectives {
	LIST_HEAD(, collective) open[BUCKETS];
	LIST_HEAD(, collective) spares;
	uint32_t spare_count;
};

static void destroy(struct collective *collective)
{
	ps_round_free(&collective->round);
	ps_pages_free(&collective->result);
	ps_buffer_free(&collective->has_joined);
	free(collective);
}

static void fail_for_loss(struct ps_exchange *exchange, uint32_t rank)
{
	ps_exchange_fail(exchange, -EPIPE, "collective %u cannot finish: worker %u %s", exchange->head.target + 1, rank,
	                 ps_shard_how_gone(exchange->connection->shard, rank));
}

static void answer(const struct collective *collective, struct ps_exchange *exchange)
{
	if (collective->lost_rank < 0)
		ps_exchange_finish(exchange);
	else
		fail_for_loss(exchange, (uint32_t)collective->lost_rank);
}

static void release(void *context)
{
	struct collective *collective = context;
	struct ps_collectives *all = collective->shard->collectives;

	if (--collective->references == 1 && collective->lender) {
		struct ps_exchange *lender = collective->lender;

		collective->lender = NULL;
		answer(collective, lender);
		return;
	}
	if (collective->references)
		return;
	if (all->spare_count == MOST_SPARES) {
		destroy(collective);
		return;
	}
	all->spare_count++;
	LIST_INSERT_HEAD(&all->spares, collective, link);
}

static void shut(struct collective *collective)
{
	struct ps_exchange *member;

	while ((member = TAILQ_FIRST(&collective->members))) {
		if (member == collective->lender) {
			ps_exchange_unpark(member);
			member->take = NULL;
			member->taken = NULL;
		} else {
			answer(collective, member);
		}
	}
	collective->is_open = false;
	LIST_REMOVE(collective, link);
	release(collective);
}

static bool takes_part(const struct ps_connection *connection, const struct collective *collective)
{
	const struct ps_exchange *exchange;

	LIST_FOREACH (exchange, &connection->exchanges, sibling)
		if (exchange->release == release && exchange->release_context == collective)
			return true;
	return false;
}

/* A lender goes early only when the job has failed. Its memory goes with it, so nothing may be sent from there. */
static void release_lender(void *context)
{
	struct collective *collective = context;
	const struct ps_shard *shard = collective->shard;

	if (collective->lender) {
		collective->lender = NULL;
		for (const struct ps_peer *peer = shard->peers; peer < shard->peers + shard->options.worker_count;
		     peer++)
			for (int urgent = 0; urgent < 2; urgent++)
				if (peer->connections[urgent] && takes_part(peer->connections[urgent], collective))
					ps_connection_close(peer->connections[urgent]);
		if (collective->is_open)
			shut(collective);
	}
	release(collective);
}

static bool sum_is_result(const struct collective *collective)
{
	const struct ps_collective_extension *shape = &collective->shape;

	return shape->kind == PS_ALLREDUCE && ps_state_type(shape->type) == shape->type &&
	       collective->shard->options.worker_count > 1;
}

static void *result_of(const struct collective *collective)
{
	if (!sum_is_result(collective))
		return collective->result.data;
	return collective->lender ? collective->round.home : collective->round.sum.data;
}

static void finish_elements(void *context, uint64_t at, size_t count, const void *last, void *wide_sum)
{
	struct collective *collective = context;
	enum til_ps_type type = collective->shape.type;
	size_t size = ps_type_size(type);

	if (!wide_sum) {
		memcpy((uint8_t *)collective->result.data + at * size, last, count * size);
		return;
	}
	if (last)
		ps_reduce(wide_sum, last, count, type, collective->shape.reduction);
	if (collective->shape.reduction == TIL_PS_REDUCE_MEAN)
		ps_divide(wide_sum, count, type, collective->shard->options.worker_count);
	if (!sum_is_result(collective))
		ps_narrow((uint8_t *)collective->result.data + at * size, wide_sum, count, type);
}

static int prepare(struct collective *collective)
{
	uint32_t workers = collective->shard->options.worker_count;
	struct ps_round_options round = {
	        .length = collective->share.end - collective->share.begin,
	        .chunk_length = ps_write_size(collective->shard->options.credits) /
	                        ps_collective_element_size(&collective->shape),
	        .type = collective->shape.type,
	        .reduction = collective->shape.reduction,
	        .workers = workers,
	        .numa_node = collective->shard->options.numa_node,
	        .context = collective,
	        .finish = finish_elements,
	};

	if (ps_buffer_reserve(&collective->has_joined, workers))
		return -ENOMEM;
	memset(collective->has_joined.data, 0, workers);
	if (!sum_is_result(collective) && ps_pages_reserve(&collective->result, collective->bytes, round.numa_node))
		return -ENOMEM;
	return collective->shape.kind == PS_ALLREDUCE ? ps_round_init(&collective->round, &round, false) : 0;
}

/* The smallest spare that is large enough or, failing that, the largest. */
static struct collective *take_spare(struct ps_collectives *all, uint64_t bytes)
{
	struct collective *spare, *best = NULL;
	size_t best_room = 0;

	LIST_FOREACH (spare, &all->spares, link) {
		size_t room = spare->round.sum.capacity + spare->result.capacity;

		if (!best || (best_room < bytes ? room > best_room : room >= bytes && room < best_room)) {
			best = spare;
			best_room = room;
		}
	}
	if (!best)
		return calloc(1, sizeof(*best));
	LIST_REMOVE(best, link);
	all->spare_count--;
	return best;
}

static struct collective *find_or_open(struct ps_exchange *exchange, const struct ps_collective_extension *shape,
                                       struct ps_range share)
{
	struct ps_shard *shard = exchange->connection->shard;
	uint32_t number = exchange->head.target;
	uint64_t bytes = (share.end - share.begin) * ps_collective_element_size(shape);
	struct collective *collective;

	if (!shard->collectives && !(shard->collectives = calloc(1, sizeof(*shard->collectives))))
		return NULL;
	LIST_FOREACH (collective, &shard->collectives->open[number % BUCKETS], link)
		if (collective->number == number)
			return collective;
	collective = take_spare(shard->collectives, bytes);
	if (!collective)
		return NULL;
	*collective = (struct collective){
	        .shard = shard,
	        .number = number,
	        .shape = *shape,
	        .first_rank = exchange->connection->rank,
	        .share = share,
	        .bytes = bytes,
	        .is_open = true,
	        .references = 1,
	        .lost_rank = -1,
	        .round = collective->round,
	        .result = collective->result,
	        .has_joined = collective->has_joined,
	};
	TAILQ_INIT(&collective->members);
	if (prepare(collective)) {
		destroy(collective);
		return NULL;
	}
	LIST_INSERT_HEAD(&shard->collectives->open[number % BUCKETS], collective, link);
	return collective;
}

/* How much of the result is final. An allgather's pieces come in any order, so none is until all are. */
static uint64_t final_bytes(const struct collective *collective)
{
	if (collective->shape.kind == PS_ALLREDUCE)
		return ps_round_closed(&collective->round) * ps_type_size(collective->shape.type);
	if (collective->supplied == collective->bytes)
		return collective->bytes;
	return collective->shape.kind == PS_BROADCAST ? collective->supplied / PS_CHUNK_BYTES * PS_CHUNK_BYTES : 0;
}

static bool can_lend(const struct ps_exchange *exchange, const uint8_t *data)
{
	const struct collective *collective = exchange->work;

	return !exchange->received && !collective->lender && exchange->connection->outbox.channel->is_direct &&
	       sum_is_result(collective) && collective->bytes >= SMALLEST_LOAN_BYTES &&
	       exchange->head.flags & PS_FLAG_WINDOW && exchange->window.address == (uintptr_t)data;
}

/* Nothing has been answered yet, as no sum is final without the lender's values. */
static void borrow(struct collective *collective, struct ps_exchange *lender)
{
	void *home = (void *)(uintptr_t)lender->window.address;
	struct ps_exchange *member;

	collective->lender = lender;
	lender->release = release_lender;
	ps_round_move_to(&collective->round, home);
	TAILQ_FOREACH (member, &collective->members, parked)
		member->sources[0].data = home;
}

static void take_values(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	struct collective *collective = exchange->work;
	struct ps_exchange *member;
	uint64_t final;

	if (can_lend(exchange, data))
		borrow(collective, exchange);
	if (collective->shape.kind == PS_ALLREDUCE) {
		int shift = __builtin_ctzl(ps_type_size(collective->shape.type));

		ps_round_add(&collective->round, exchange->connection->rank, exchange->received >> shift,
		             bytes >> shift, data);
	} else {
		memcpy((uint8_t *)collective->result.data + exchange->offset + exchange->received, data, bytes);
		collective->supplied += bytes;
	}
	final = final_bytes(collective);
	if (final == collective->offered || final == collective->bytes)
		return;
	collective->offered = final;
	TAILQ_FOREACH (member, &collective->members, parked)
		ps_exchange_offer(member, final);
}

/* Nobody's collective ends before everybody's has begun, so a worker that is ahead cannot pile them up. */
static void values_taken(struct ps_exchange *exchange)
{
	struct collective *collective = exchange->work;

	if (collective->joined < collective->shard->options.worker_count || final_bytes(collective) < collective->bytes)
		return;
	ps_shard_note_last(collective->shard, exchange->connection->rank);
	shut(collective);
}

static const char *describe(const struct ps_collective_extension *shape, char text[static 96])
{
	static const char *const reductions[] = {"sum", "mean", "min", "max"};

	if (shape->kind == PS_ALLREDUCE)
		snprintf(text, 96, "an allreduce (%s) of %" PRIu64 " %s", reductions[shape->reduction], shape->length,
		         ps_type_name(shape->type));
	else if (shape->kind == PS_BROADCAST)
		snprintf(text, 96, "a broadcast of %" PRIu64 " bytes from worker %u", shape->length, shape->root);
	else
		snprintf(text, 96, "an allgather of %" PRIu64 " bytes in all", shape->length);
	return text;
}

static bool may_join(struct ps_exchange *exchange, const struct collective *collective,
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
	return !exchange->status;
}

static bool is_well_formed(const struct ps_collective_extension *shape, const struct ps_shard_options *options)
{
	return shape->kind <= PS_ALLGATHER && shape->type <= TIL_PS_INT64 && shape->reduction <= TIL_PS_REDUCE_MAX &&
	       shape->root < options->worker_count && shape->length && shape->length < UINT64_C(1) << 56 &&
	       (shape->kind != PS_ALLGATHER || shape->length % options->worker_count == 0);
}

static void join(struct ps_exchange *exchange, struct collective *collective, uint64_t offset)
{
	((bool *)collective->has_joined.data)[exchange->connection->rank] = true;
	collective->joined++;
	collective->references++;
	exchange->work = exchange->release_context = collective;
	exchange->release = release;
	exchange->offset = offset;
	exchange->take = take_values;
	exchange->taken = values_taken;
	exchange->reply_bytes = exchange->head.flags & PS_FLAG_PULL ? collective->bytes : 0;
	exchange->sources[0] = (struct til_ps_part){result_of(collective), collective->bytes};
	ps_exchange_park(exchange, &collective->members);
	ps_exchange_offer(exchange, collective->offered);
}

void ps_collective_begin(struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	const struct ps_shard_options *options = ps_options_of(exchange);
	uint32_t rank = exchange->connection->rank;
	int missing = exchange->connection->shard->missing_founder;
	struct collective *collective;
	struct ps_range share, supply;
	size_t size;

	if (missing >= 0) {
		fail_for_loss(exchange, (uint32_t)missing);
		return;
	}
	if (!is_well_formed(shape, options) || rank >= options->worker_count) {
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent a collective that is malformed or not its own",
		                 rank);
		return;
	}
	size = ps_collective_element_size(shape);
	share = ps_collective_range(shape, exchange->head.target, options->index, options->count);
	supply = ps_collective_supply(shape, share, rank, options->worker_count);
	if (share.begin == share.end || exchange->head.bytes != (supply.end - supply.begin) * size)
		ps_exchange_fail(exchange, -EPROTO, "worker %u sent the wrong share of a collective", rank);
	else if ((share.end - share.begin) * size > options->message_max ||
	         !(collective = find_or_open(exchange, shape, share)))
		ps_exchange_fail(exchange, -ECONNABORTED,
		                 "the server has no memory for %" PRIu64 " bytes of a collective",
		                 (share.end - share.begin) * size);
	else if (may_join(exchange, collective, shape))
		join(exchange, collective, supply.begin - share.begin);
}

static bool has_not_joined(const void *context, uint32_t rank)
{
	const struct collective *collective = context;

	return rank < collective->shard->options.worker_count && !((const bool *)collective->has_joined.data)[rank];
}

void ps_collectives_review(struct ps_shard *shard)
{
	char ranks[PS_RANKS_TEXT_MAX], sentence[TIL_ERROR_MAX];
	struct collective *collective;

	for (int bucket = 0; shard->collectives && bucket < BUCKETS; bucket++) {
		LIST_FOREACH (collective, &shard->collectives->open[bucket], link) {
			snprintf(sentence, sizeof(sentence), "collective %u waits for %s", collective->number + 1,
			         ps_shard_name_ranks(shard, has_not_joined, collective, ranks));
			ps_exchange_tell_slow(shard, &collective->members, sentence);
		}
	}
}

void ps_collectives_lose_worker(struct ps_shard *shard, uint32_t rank)
{
	for (int bucket = 0; shard->collectives && bucket < BUCKETS; bucket++) {
		for (struct collective *collective = LIST_FIRST(&shard->collectives->open[bucket]), *next; collective;
		     collective = next) {
			next = LIST_NEXT(collective, link);
			collective->lost_rank = (int)rank;
			shut(collective);
		}
	}
}

void ps_collectives_destroy(struct ps_shard *shard)
{
	if (!shard->collectives)
		return;
	ps_collectives_lose_worker(shard, 0);
	for (struct collective *spare = LIST_FIRST(&shard->collectives->spares), *next; spare; spare = next) {
		next = LIST_NEXT(spare, link);
		destroy(spare);
	}
	free(shard->collectives);
}
