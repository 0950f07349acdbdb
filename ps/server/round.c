#include "server/round.h"

#include "protocol/layout.h"
#include "store/memory.h"
#include "store/reduce.h"
#include <assert.h>
#include <string.h>

static size_t wide_size(const struct ps_round *round)
{
	return ps_type_size(ps_state_type(round->options.type));
}

static void *sum_at(const struct ps_round *round, uint64_t at)
{
	bool is_in_place = round->in_place && (at < round->own_begin || at >= round->own_end);

	return (is_in_place ? round->in_place : (uint8_t *)round->sum.data) + at * wide_size(round);
}

static uint8_t *copy_at(const struct ps_round *round, uint32_t rank, uint64_t at)
{
	return (uint8_t *)round->copies.data + (rank * round->options.length + at) * ps_type_size(round->options.type);
}

static int reserve(const struct ps_round *round, struct ps_pages *pages, size_t bytes, bool touch)
{
	int status = ps_pages_reserve(pages, bytes, round->options.numa_node);

	if (!status && touch && bytes)
		ps_memory_touch(pages->data, bytes);
	return status;
}

int ps_round_init(struct ps_round *round, const struct ps_round_options *options, bool touch)
{
	uint64_t chunks = options->length / options->chunk_length + 1;
	int status;

	round->options = *options;
	/* Addition is commutative, so the order matters only with three workers or more. */
	round->options.in_rank_order &= options->workers > 2;
	round->expected = options->workers;
	status = ps_buffer_reserve(&round->arrivals, chunks * sizeof(uint32_t));
	if (!status)
		memset(round->arrivals.data, 0, chunks * sizeof(uint32_t));
	if (!status && (options->workers > 1 || options->whole_chunks))
		status = reserve(round, &round->sum, options->length * wide_size(round), touch);
	if (!status && round->options.in_rank_order) {
		status = reserve(round, &round->copies,
		                 options->workers * options->length * ps_type_size(options->type), touch);
		if (!status)
			status = ps_buffer_reserve(&round->present, options->workers);
		if (!status)
			memset(round->present.data, true, options->workers);
	}
	ps_round_restart(round);
	return status;
}

void ps_round_free(struct ps_round *round)
{
	ps_pages_free(&round->sum);
	ps_buffer_free(&round->arrivals);
	ps_pages_free(&round->copies);
	ps_buffer_free(&round->present);
}

void ps_round_restart(struct ps_round *round)
{
	round->in_place = NULL;
	round->filled = round->finished = round->open_chunk = 0;
	round->open_end = til_min(round->options.chunk_length, round->options.length);
}

void ps_round_resume(struct ps_round *round, uint64_t finished)
{
	const struct ps_round_options *options = &round->options;

	memset(round->arrivals.data, 0, (options->length / options->chunk_length + 1) * sizeof(uint32_t));
	if (options->in_rank_order)
		memset(round->present.data, true, options->workers);
	round->expected = options->workers;
	round->filled = round->finished = finished;
	round->open_chunk = finished / round->options.chunk_length;
	round->open_end = til_min((round->open_chunk + 1) * round->options.chunk_length, round->options.length);
}

static void accumulate(struct ps_round *round, uint64_t at, size_t count, const uint8_t *values)
{
	const struct ps_round_options *options = &round->options;
	size_t added = round->filled > at ? til_min(count, round->filled - at) : 0;

	if (added)
		ps_reduce(sum_at(round, at), values, added, options->type, options->reduction);
	if (added < count) {
		ps_widen(sum_at(round, at + added), values + added * ps_type_size(options->type), count - added,
		         options->type);
		round->filled = at + count;
	}
}

static void finish_sum_to(struct ps_round *round, uint64_t end)
{
	uint64_t at = round->finished;

	if (at == end)
		return;
	for (uint32_t rank = 0; round->options.in_rank_order && rank < round->options.workers; rank++)
		if (((const bool *)round->present.data)[rank])
			accumulate(round, at, end - at, copy_at(round, rank, at));
	round->options.finish(round->options.context, at, end - at, NULL, sum_at(round, at));
	round->finished = end;
}

static void close_full_chunks(struct ps_round *round)
{
	uint32_t *arrivals = round->arrivals.data;

	while (round->expected && arrivals[round->open_chunk] == round->expected) {
		finish_sum_to(round, round->open_end);
		arrivals[round->open_chunk++] = 0;
		round->open_end = til_min(round->open_end + round->options.chunk_length, round->options.length);
		if (round->finished == round->options.length)
			break;
	}
}

static void add_within_chunk(struct ps_round *round, uint32_t rank, uint64_t chunk, uint64_t at, size_t count,
                             const uint8_t *values)
{
	const struct ps_round_options *options = &round->options;
	bool is_last = ((const uint32_t *)round->arrivals.data)[chunk] + 1 == round->expected;

	if (options->in_rank_order) {
		memcpy(copy_at(round, rank, at), values, count * ps_type_size(options->type));
	} else if (is_last && !options->whole_chunks) {
		finish_sum_to(round, at);
		options->finish(options->context, at, count, values, round->expected > 1 ? sum_at(round, at) : NULL);
		round->finished = at + count;
	} else if (values) {
		accumulate(round, at, count, values);
	}
}

void ps_round_sum_in_place(struct ps_round *round, void *in_place)
{
	assert(!round->options.in_rank_order && !round->options.whole_chunks && !round->finished);
	round->in_place = in_place;
	round->own_begin = 0;
	round->own_end = round->filled;
	round->filled = round->options.length;
}

/* How many of the @count sums from @at on are in the same buffer. */
static size_t contiguous_sums(const struct ps_round *round, uint64_t at, size_t count)
{
	if (!round->in_place || at >= round->own_end)
		return count;
	return til_min(count, (at < round->own_begin ? round->own_begin : round->own_end) - at);
}

/*
 * What to add to the sums at @at. Normally that is @values. If they are the in-place buffer itself, it is whatever was
 * summed in the round's own buffer before they arrived, or NULL if nothing was.
 */
static const uint8_t *addend_of(struct ps_round *round, uint64_t at, size_t count, const uint8_t *values)
{
	if (!round->in_place || values != round->in_place + at * wide_size(round))
		return values;
	if (at >= round->own_end)
		return NULL;

	const uint8_t *earlier_sums = sum_at(round, at);

	round->own_begin = at + count;
	return earlier_sums;
}

void ps_round_add(struct ps_round *round, uint32_t rank, uint64_t at, size_t count, const void *values)
{
	const struct ps_round_options *options = &round->options;
	const uint8_t *next = values;

	assert(at + count <= options->length);
	while (count) {
		uint64_t chunk = at < round->open_end ? round->open_chunk : at / options->chunk_length;
		uint64_t end = til_min((chunk + 1) * options->chunk_length, options->length);
		size_t taken = contiguous_sums(round, at, til_min(count, end - at));

		add_within_chunk(round, rank, chunk, at, taken, addend_of(round, at, taken, next));
		at += taken;
		count -= taken;
		next += taken * ps_type_size(options->type);
		if (at == end) {
			((uint32_t *)round->arrivals.data)[chunk]++;
			close_full_chunks(round);
		}
	}
}

void ps_round_remove_worker(struct ps_round *round, uint32_t rank)
{
	assert(round->expected);
	round->expected--;
	if (round->options.in_rank_order)
		((bool *)round->present.data)[rank] = false;
	close_full_chunks(round);
}
