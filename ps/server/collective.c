/*
 * A shard's share of each collective: it gathers the workers' values in a buffer and answers them all from it.
 *
 * For a worker in the shard's own process, that buffer may be the worker's own (see can_sum_in_place()), which saves
 * two copies. The request of the buffer's owner then ends last, because the replies to the others may be retransmitted
 * from the buffer until they are acknowledged.
 */
#include "server/collective.h"

#include "store/reduce.h"
#include <stdio.h>

/* For a smaller share, copying costs less than making the buffer's owner wait for the other workers' ACKs. */
#define MIN_IN_PLACE_BYTES (64u << 10)

void ps_collective_fail(struct ps_exchange *exchange, uint32_t rank)
{
	ps_exchange_fail(exchange, -EPIPE, "collective %u cannot finish: worker %u %s", exchange->header.target + 1,
	                 rank, ps_shard_loss_reason(exchange->connection->shard, rank));
}

static void answer(const struct ps_collective *collective, struct ps_exchange *exchange)
{
	if (collective->lost_rank < 0)
		ps_exchange_finish(exchange);
	else
		ps_collective_fail(exchange, (uint32_t)collective->lost_rank);
}

static void release(void *context)
{
	struct ps_collective *collective = context;

	assert(collective->references);
	if (--collective->references == 1 && collective->buffer_owner) {
		struct ps_exchange *buffer_owner = collective->buffer_owner;

		collective->buffer_owner = NULL;
		answer(collective, buffer_owner);
	} else if (!collective->references) {
		ps_collective_recycle(&collective->shard->collectives, collective);
	}
}

static void close_collective(struct ps_collective *collective)
{
	struct ps_exchange *member;

	while ((member = TAILQ_FIRST(&collective->members))) {
		if (member == collective->buffer_owner) {
			ps_exchange_stop_waiting(member);
			member->body.on_data = NULL;
			member->body.on_end = NULL;
		} else {
			answer(collective, member);
		}
	}
	collective->is_open = false;
	LIST_REMOVE(collective, link);
	LIST_REMOVE(collective, bucket_link);
	collective->shard->collectives.open_count--;
	release(collective);
}

static bool takes_part(const struct ps_connection *connection, const struct ps_collective *collective)
{
	const struct ps_exchange *exchange;

	LIST_FOREACH (exchange, &connection->exchanges, sibling)
		if (exchange->cleanup.run == release && exchange->cleanup.context == collective)
			return true;
	return false;
}

/*
 * The buffer's owner is freed before the other requests only if the job has failed. Its memory is then invalid, so
 * close every connection that might still send from it.
 */
static void release_buffer_owner(void *context)
{
	struct ps_collective *collective = context;
	const struct ps_shard *shard = collective->shard;

	if (collective->buffer_owner) {
		collective->buffer_owner = NULL;
		for (const struct ps_peer *peer = shard->peers; peer < shard->peers + shard->options.worker_count;
		     peer++)
			for (int urgent = 0; urgent < 2; urgent++)
				if (peer->connections[urgent] && takes_part(peer->connections[urgent], collective))
					ps_connection_close(peer->connections[urgent]);
		if (collective->is_open)
			close_collective(collective);
	}
	release(collective);
}

static bool sum_is_result(const struct ps_collective *collective)
{
	const struct ps_collective_extension *shape = &collective->shape;

	return shape->kind == PS_ALLREDUCE && ps_state_type(shape->type) == shape->type &&
	       collective->shard->options.worker_count > 1;
}

static void *result_of(const struct ps_collective *collective)
{
	if (!sum_is_result(collective))
		return collective->result.data;
	return collective->buffer_owner ? collective->round.in_place : collective->round.sum.data;
}

static void finish_elements(void *context, uint64_t at, size_t count, const void *last, void *wide_sum)
{
	struct ps_collective *collective = context;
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

static int prepare(struct ps_collective *collective)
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

static struct ps_collective_bucket *bucket_of(const struct ps_collectives *all, uint32_t number)
{
	return &all->buckets[number & (all->bucket_count - 1)];
}

static int grow_buckets(struct ps_collectives *all)
{
	uint32_t count = all->bucket_count ? 2 * all->bucket_count : 64;
	struct ps_collective_bucket *buckets = calloc(count, sizeof(*buckets));
	struct ps_collective *collective;

	if (!buckets)
		return -ENOMEM;
	free(all->buckets);
	all->buckets = buckets;
	all->bucket_count = count;
	LIST_FOREACH (collective, &all->open, link)
		LIST_INSERT_HEAD(bucket_of(all, collective->number), collective, bucket_link);
	return 0;
}

struct ps_collective *ps_collective_open(struct ps_exchange *exchange, const struct ps_collective_extension *shape,
                                         struct ps_range share)
{
	struct ps_shard *shard = exchange->connection->shard;
	uint32_t number = exchange->header.target;
	uint64_t bytes = (share.end - share.begin) * ps_collective_element_size(shape);
	struct ps_collectives *all = &shard->collectives;
	struct ps_collective *collective;

	if (all->open_count == all->bucket_count && grow_buckets(all))
		return NULL;
	LIST_FOREACH (collective, bucket_of(all, number), bucket_link)
		if (collective->number == number)
			return collective;
	collective = ps_collective_take_spare(all, bytes);
	if (!collective)
		return NULL;
	*collective = (struct ps_collective){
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
		ps_collective_destroy(collective);
		return NULL;
	}
	LIST_INSERT_HEAD(&all->open, collective, link);
	LIST_INSERT_HEAD(bucket_of(all, number), collective, bucket_link);
	all->open_count++;
	return collective;
}

/*
 * How many leading bytes of the result are final. An allgather's parts arrive in any order, so it waits for them all.
 */
static uint64_t final_bytes(const struct ps_collective *collective)
{
	if (collective->shape.kind == PS_ALLREDUCE)
		return ps_round_closed(&collective->round) * ps_type_size(collective->shape.type);
	if (collective->supplied == collective->bytes)
		return collective->bytes;
	return collective->shape.kind == PS_BROADCAST ? collective->supplied / PS_CHUNK_BYTES * PS_CHUNK_BYTES : 0;
}

static bool can_sum_in_place(const struct ps_exchange *exchange, const uint8_t *data)
{
	const struct ps_collective *collective = exchange->work;

	return !exchange->body.received && !collective->buffer_owner &&
	       exchange->connection->outbox.channel->is_direct && sum_is_result(collective) &&
	       collective->bytes >= MIN_IN_PLACE_BYTES && exchange->header.flags & PS_FLAG_WINDOW &&
	       exchange->window.address == (uintptr_t)data;
}

/* Switching buffers is safe: no sum is final without the owner's values, so no reply has been sent yet. */
static void sum_in_place(struct ps_collective *collective, struct ps_exchange *buffer_owner)
{
	void *in_place = (void *)(uintptr_t)buffer_owner->window.address;
	struct ps_exchange *member;

	collective->buffer_owner = buffer_owner;
	buffer_owner->cleanup.run = release_buffer_owner;
	ps_round_sum_in_place(&collective->round, in_place);
	TAILQ_FOREACH (member, &collective->members, wait.link)
		member->sources[0].data = in_place;
}

static void receive_values(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	struct ps_collective *collective = exchange->work;
	struct ps_exchange *member;
	uint64_t final;

	if (can_sum_in_place(exchange, data))
		sum_in_place(collective, exchange);
	if (collective->shape.kind == PS_ALLREDUCE) {
		int shift = __builtin_ctzl(ps_type_size(collective->shape.type));

		ps_round_add(&collective->round, exchange->connection->rank, exchange->body.received >> shift,
		             bytes >> shift, data);
	} else {
		memcpy((uint8_t *)collective->result.data + exchange->offset + exchange->body.received, data, bytes);
		collective->supplied += bytes;
	}
	final = final_bytes(collective);
	if (final == collective->ready_bytes || final == collective->bytes)
		return;
	collective->ready_bytes = final;
	TAILQ_FOREACH (member, &collective->members, wait.link)
		ps_exchange_set_ready(member, final);
}

/* A collective ends only once every worker has joined it, which limits how far one worker can run ahead. */
static void values_received(struct ps_exchange *exchange)
{
	struct ps_collective *collective = exchange->work;

	if (collective->joined < collective->shard->options.worker_count || final_bytes(collective) < collective->bytes)
		return;
	ps_shard_count_straggler(collective->shard, exchange->connection->rank);
	close_collective(collective);
}

void ps_collective_join(struct ps_exchange *exchange, struct ps_collective *collective, uint64_t offset)
{
	((bool *)collective->has_joined.data)[exchange->connection->rank] = true;
	collective->joined++;
	collective->references++;
	exchange->work = exchange->cleanup.context = collective;
	exchange->cleanup.run = release;
	exchange->offset = offset;
	exchange->body.on_data = receive_values;
	exchange->body.on_end = values_received;
	exchange->reply.bytes = exchange->header.flags & PS_FLAG_PULL ? collective->bytes : 0;
	exchange->sources[0] = (struct til_ps_part){result_of(collective), collective->bytes};
	ps_exchange_wait(exchange, &collective->members);
	ps_exchange_set_ready(exchange, collective->ready_bytes);
}

static bool has_not_joined(const void *context, uint32_t rank)
{
	const struct ps_collective *collective = context;

	return rank < collective->shard->options.worker_count && !((const bool *)collective->has_joined.data)[rank];
}

void ps_collectives_on_timer(struct ps_shard *shard)
{
	char ranks[PS_RANKS_TEXT_MAX], text[TIL_ERROR_MAX];
	struct ps_collective *collective;

	LIST_FOREACH (collective, &shard->collectives.open, link) {
		snprintf(text, sizeof(text), "collective %u waits for %s", collective->number + 1,
		         ps_shard_name_ranks(shard, has_not_joined, collective, ranks));
		ps_exchange_report_slow(shard, &collective->members, text);
	}
}

void ps_collectives_fail_all(struct ps_shard *shard, uint32_t rank)
{
	for (struct ps_collective *collective = LIST_FIRST(&shard->collectives.open), *next; collective;
	     collective = next) {
		next = LIST_NEXT(collective, link);
		collective->lost_rank = (int)rank;
		close_collective(collective);
	}
}
