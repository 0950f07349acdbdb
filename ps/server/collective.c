/*
 * A shard's share of each collective: it gathers the parties' values in a buffer and answers them all from it. A party
 * is a worker, which may stand for all the members of its group on its host. The shard does not know a group's members,
 * so it is the parties that cancel a collective when one is lost.
 *
 * For a worker in the shard's own process, that buffer may be the worker's own (see can_sum_in_place()), which saves
 * two copies. The request of the buffer's owner then ends last, because the replies to the others may be retransmitted
 * from the buffer until they are acknowledged.
 */
#include "server/collective.h"

#include "server/replica/replica.h"
#include "store/reduce.h"
#include <stdio.h>

/* For a smaller share, copying costs less than making the buffer's owner wait for the other workers' ACKs. */
#define MIN_IN_PLACE_BYTES (64u << 10)

static void answer(const struct ps_collective *collective, struct ps_exchange *exchange)
{
	if (collective->loss)
		ps_exchange_fail(exchange, -EPIPE, "worker %u %s", collective->lost_rank,
		                 ps_loss_text(collective->loss));
	else
		ps_exchange_finish(exchange);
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

static bool reduces(const struct ps_collective *collective)
{
	return ps_call_reduces(&collective->shape.call) && collective->shape.share_bytes;
}

static enum til_ps_type type_of(const struct ps_collective *collective)
{
	return ps_call_wire_type(&collective->shape.call);
}

static bool sum_is_result(const struct ps_collective *collective)
{
	return reduces(collective) && ps_state_type(type_of(collective)) == type_of(collective) &&
	       collective->shape.parties > 1;
}

static uint8_t *result_of(const struct ps_collective *collective)
{
	if (!sum_is_result(collective))
		return collective->result.data;
	return collective->buffer_owner ? collective->round.in_place : collective->round.sum.data;
}

static void finish_elements(void *context, uint64_t at, size_t count, const void *last, void *wide_sum)
{
	struct ps_collective *collective = context;
	enum til_ps_type type = type_of(collective);

	if (!wide_sum) {
		memcpy((uint8_t *)collective->result.data + at * ps_type_size(type), last, count * ps_type_size(type));
		return;
	}
	if (last)
		ps_reduce(wide_sum, last, count, type, collective->shape.call.reduction);
	if (collective->shape.divisor > 1)
		ps_divide(wide_sum, count, type, collective->shape.divisor);
	if (!sum_is_result(collective))
		ps_narrow((uint8_t *)collective->result.data + at * ps_type_size(type), wide_sum, count, type);
}

static int prepare(struct ps_collective *collective)
{
	const struct ps_collective_extension *shape = &collective->shape;
	size_t size = ps_type_size(type_of(collective));
	struct ps_round_options round = {
	        .length = shape->share_bytes / size,
	        .chunk_length = ps_write_size(collective->shard->options.credits) / size,
	        .type = type_of(collective),
	        .reduction = shape->call.reduction,
	        .workers = shape->parties,
	        .numa_node = collective->shard->options.numa_node,
	        .context = collective,
	        .finish = finish_elements,
	};

	if (ps_buffer_reserve(&collective->has_joined, shape->parties))
		return -ENOMEM;
	memset(collective->has_joined.data, 0, shape->parties);
	if (!sum_is_result(collective) && ps_pages_reserve(&collective->result, shape->share_bytes, round.numa_node))
		return -ENOMEM;
	return reduces(collective) ? ps_round_init(&collective->round, &round, false) : 0;
}

static struct ps_collective_bucket *bucket_of(const struct ps_collectives *all,
                                              const struct ps_collective_extension *shape, uint32_t number)
{
	return &all->buckets[(ps_hash_id(shape->group + shape->part) + number) & (all->bucket_count - 1)];
}

static struct ps_collective *find(const struct ps_collectives *all, const struct ps_collective_extension *shape,
                                  uint32_t number)
{
	struct ps_collective *collective;

	if (!all->open_count)
		return NULL;
	LIST_FOREACH (collective, bucket_of(all, shape, number), bucket_link)
		if (collective->number == number && collective->shape.group == shape->group &&
		    collective->shape.part == shape->part)
			break;
	return collective;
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
		LIST_INSERT_HEAD(bucket_of(all, &collective->shape, collective->number), collective, bucket_link);
	return 0;
}

struct ps_collective *ps_collective_open(struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	struct ps_shard *shard = exchange->connection->shard;
	uint32_t number = exchange->header.target;
	struct ps_collectives *all = &shard->collectives;
	struct ps_collective *collective = find(all, shape, number);

	if (collective)
		return collective;
	if (all->open_count == all->bucket_count && grow_buckets(all))
		return NULL;
	collective = ps_collective_take_spare(all, shape->share_bytes);
	if (!collective)
		return NULL;
	*collective = (struct ps_collective){
	        .shard = shard,
	        .number = number,
	        .shape = *shape,
	        .first_rank = exchange->connection->rank,
	        .is_open = true,
	        .references = 1,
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
	LIST_INSERT_HEAD(bucket_of(all, shape, number), collective, bucket_link);
	all->open_count++;
	return collective;
}

/* How many leading bytes of the result are final. */
static uint64_t final_bytes(const struct ps_collective *collective)
{
	if (reduces(collective))
		return ps_round_closed(&collective->round) * ps_type_size(type_of(collective));
	if (collective->supplied == collective->shape.share_bytes)
		return collective->supplied;
	return collective->leading / PS_CHUNK_BYTES * PS_CHUNK_BYTES;
}

static void set_ready(struct ps_exchange *exchange, uint64_t final)
{
	ps_exchange_set_ready(exchange, final - til_min(final, exchange->reply_offset));
}

static bool can_sum_in_place(const struct ps_exchange *exchange, const uint8_t *data)
{
	const struct ps_collective *collective = exchange->work;

	return !exchange->body.received && !collective->buffer_owner &&
	       exchange->connection->outbox.channel->is_direct && sum_is_result(collective) &&
	       exchange->reply.bytes == collective->shape.share_bytes && exchange->reply.bytes >= MIN_IN_PLACE_BYTES &&
	       exchange->header.flags & PS_FLAG_WINDOW && exchange->window.address == (uintptr_t)data;
}

/* Switching buffers is safe: no sum is final without the owner's values, so no reply has been sent yet. */
static void sum_in_place(struct ps_collective *collective, struct ps_exchange *buffer_owner)
{
	uint8_t *in_place = (uint8_t *)(uintptr_t)buffer_owner->window.address;
	struct ps_exchange *member;

	collective->buffer_owner = buffer_owner;
	buffer_owner->cleanup.run = release_buffer_owner;
	ps_round_sum_in_place(&collective->round, in_place);
	TAILQ_FOREACH (member, &collective->members, wait.link)
		member->sources[0].data = in_place + member->reply_offset;
}

static void receive_values(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	struct ps_collective *collective = exchange->work;
	uint64_t at = exchange->offset + exchange->body.received, final;
	struct ps_exchange *member;

	if (can_sum_in_place(exchange, data))
		sum_in_place(collective, exchange);
	if (reduces(collective)) {
		int shift = __builtin_ctzl(ps_type_size(type_of(collective)));

		/* A round needs the rank only to sum in rank order. */
		ps_round_add(&collective->round, 0, at >> shift, bytes >> shift, data);
	} else {
		memcpy((uint8_t *)collective->result.data + at, data, bytes);
		collective->supplied += bytes;
		if (exchange->offset <= collective->leading)
			collective->leading = til_max(collective->leading, at + bytes);
	}
	final = final_bytes(collective);
	/* With replicas only a whole result is logged, and until then a party may have to send its values again. */
	if (final == collective->ready_bytes || final == collective->shape.share_bytes || collective->shard->replica)
		return;
	collective->ready_bytes = final;
	TAILQ_FOREACH (member, &collective->members, wait.link)
		set_ready(member, final);
}

/* A party that has its answer does not send its values again, so the others' answers must outlive a failover. */
static void keep_result(struct ps_collective *collective)
{
	struct ps_call *result = ps_tensor_create(result_of(collective), collective->shape.share_bytes);
	struct ps_exchange *member;

	if (!result) {
		ps_exchange_fail_all(&collective->members, -ECONNABORTED, til_last_error());
		return;
	}
	if (collective->shard->log)
		ps_log_tensor(collective->shard, result);
	TAILQ_FOREACH (member, &collective->members, wait.link)
		ps_progress_keep(member, result);
	ps_call_release(result);
}

/* A collective ends only once every party has joined it, which limits how far one worker can run ahead. */
static void values_received(struct ps_exchange *exchange)
{
	struct ps_collective *collective = exchange->work;

	if (collective->joined < collective->shape.parties || final_bytes(collective) < collective->shape.share_bytes)
		return;
	/* A party that has hung up is moving to the next primary. No result can be kept for it, so all must follow. */
	if (collective->shard->replica && collective->references - 1 < collective->joined)
		return;
	if (!collective->shape.part)
		ps_shard_count_straggler(collective->shard, exchange->connection->rank);
	if (collective->shard->replica)
		keep_result(collective);
	close_collective(collective);
}

void ps_collective_join(struct ps_exchange *exchange, struct ps_collective *collective,
                        const struct ps_collective_extension *shape)
{
	((bool *)collective->has_joined.data)[shape->party] = true;
	collective->joined++;
	collective->references++;
	collective->promised += exchange->header.bytes;
	exchange->work = exchange->cleanup.context = collective;
	exchange->cleanup.run = release;
	exchange->offset = shape->body_at;
	exchange->reply_offset = shape->reply_at;
	exchange->body.on_data = receive_values;
	exchange->body.on_end = values_received;
	exchange->reply.bytes = shape->reply_bytes;
	exchange->sources[0] = (struct til_ps_part){shape->reply_bytes ? result_of(collective) + shape->reply_at : NULL,
	                                            shape->reply_bytes};
	ps_exchange_wait(exchange, &collective->members);
	set_ready(exchange, collective->ready_bytes);
}

void ps_collective_cancel(struct ps_exchange *exchange, const struct ps_collective_extension *shape)
{
	struct ps_collective *collective =
	        find(&exchange->connection->shard->collectives, shape, exchange->header.target);

	if (collective) {
		collective->loss = shape->cancels;
		collective->lost_rank = (uint32_t)exchange->header.count;
		close_collective(collective);
	}
	exchange->body.on_end = ps_exchange_finish;
}

static bool has_not_joined(const void *context, uint32_t rank)
{
	const struct ps_collective *collective = context;

	return rank < collective->shape.parties && !((const bool *)collective->has_joined.data)[rank];
}

/* A party's number is its rank in the job only if all workers are parties. */
static const char *name_late_parties(const struct ps_collective *collective, char text[PS_RANKS_TEXT_MAX])
{
	uint32_t parties = collective->shape.parties;

	if (collective->joined == parties || (!collective->shape.group && collective->shape.call.kind != PS_PAIR &&
	                                      parties == collective->shard->options.worker_count))
		return ps_shard_name_ranks(collective->shard, has_not_joined, collective, text);
	snprintf(text, PS_RANKS_TEXT_MAX, "%u of its %u hosts or workers; worker %u was the first to start it",
	         parties - collective->joined, parties, collective->first_rank);
	return text;
}

void ps_collectives_on_timer(struct ps_shard *shard)
{
	char ranks[PS_RANKS_TEXT_MAX], text[TIL_ERROR_MAX];
	struct ps_collective *collective;

	LIST_FOREACH (collective, &shard->collectives.open, link) {
		snprintf(text, sizeof(text), "collective %u waits for %s", collective->number + 1,
		         name_late_parties(collective, ranks));
		ps_exchange_report_slow(shard, &collective->members, text);
	}
}

void ps_collectives_close_all(struct ps_shard *shard)
{
	for (struct ps_collective *collective = LIST_FIRST(&shard->collectives.open), *next; collective;
	     collective = next) {
		next = LIST_NEXT(collective, link);
		close_collective(collective);
	}
}
