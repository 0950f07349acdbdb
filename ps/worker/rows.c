/* Requests on sparse tables: ids are sorted by shard, and the rows of repeated ones summed before they are pushed. */
#include "worker/state.h"

#include "store/optimizer.h"
#include "store/reduce.h"
#include <inttypes.h>
#include <string.h>

struct id_counts {
	uint32_t pushed;
	uint32_t pulled;
	uint32_t placed;
	uint64_t start; /* While staging: where this shard's part of the buffer starts. */
};

/* Rows are mostly short, and a call of memcpy() would cost more than the copy. */
static inline void copy_row(uint8_t *to, const uint8_t *from, size_t bytes)
{
	enum {
		CACHE_LINE = 64
	};

	if (bytes % CACHE_LINE || bytes > (size_t)4 * CACHE_LINE)
		memcpy(to, from, bytes);
	else
		for (size_t at = 0; at < bytes; at += CACHE_LINE)
			memcpy(to + at, from + at, CACHE_LINE);
}

/* Put each distinct id in its shard's batches, and note in @rows_at where its row goes. */
static void place_ids(struct til_ps_request *request, uint8_t **rows_at)
{
	size_t row_bytes = ps_row_bytes(&request->table->spec.options), entry = sizeof(uint64_t) + row_bytes;
	uint32_t shards = request->worker->options.shard_count, batch = ps_batch_rows(row_bytes);
	struct id_counts *counts = request->counts.data;
	const uint64_t *ids = request->index.ids.data;
	uint64_t start = 0;

	for (uint32_t number = 0; shards > 1 && number < request->index.count; number++)
		counts[ps_shard_of_id(ids[number], shards)].pushed++;
	if (shards == 1)
		counts[0].pushed = request->index.count;
	for (uint32_t shard = 0; shard < shards; start += counts[shard++].pushed * entry)
		counts[shard].start = start;
	for (uint32_t number = 0; number < request->index.count; number++) {
		struct id_counts *shard = &counts[shards > 1 ? ps_shard_of_id(ids[number], shards) : 0];
		uint32_t within = shard->placed & (batch - 1), before = shard->placed++ - within;
		uint8_t *batch_at = (uint8_t *)request->staged.data + shard->start + before * entry;

		memcpy(batch_at + within * sizeof(uint64_t), &ids[number], sizeof(uint64_t));
		rows_at[number] =
		        batch_at + til_min(batch, shard->pushed - before) * sizeof(uint64_t) + within * row_bytes;
	}
}

static void place_rows(const struct til_ps_request *request, const uint32_t *all_numbers, uint8_t *const *rows_at)
{
	enum {
		RUN = 256
	};
	const struct til_ps_table_options *table = &request->table->spec.options;
	size_t row_bytes = ps_row_bytes(table);
	bool sets = request->operation == TIL_PS_SET;
	uint32_t seen = 0;

	/* Which ids repeat cannot be predicted, so each run is first sorted, without a branch, into two lists. */
	for (size_t at = 0; at < request->rows.count; at += RUN) {
		const uint8_t *rows = (const uint8_t *)request->values + at * row_bytes;
		const uint32_t *numbers = all_numbers + at;
		size_t count = til_min(request->rows.count - at, RUN), copy_count = 0;
		uint8_t copied[RUN], added[RUN];

		for (size_t i = 0; i < count; i++) {
			bool is_new = numbers[i] == seen;

			copied[copy_count] = added[i - copy_count] = (uint8_t)i;
			copy_count += is_new | sets;
			seen += is_new;
		}
		for (size_t i = 0; i < copy_count; i++)
			copy_row(rows_at[numbers[copied[i]]], rows + copied[i] * row_bytes, row_bytes);
		for (size_t i = 0; i < count - copy_count; i++)
			ps_reduce(rows_at[numbers[added[i]]], rows + added[i] * row_bytes, table->row_length,
			          table->type, TIL_PS_REDUCE_SUM);
	}
}

/* 16-bit rows are summed as float32 and rounded once. */
static void place_narrow_rows(const struct til_ps_request *request, const uint32_t *numbers, uint8_t *const *rows_at,
                              float *sums)
{
	const struct til_ps_table_options *table = &request->table->spec.options;
	const uint8_t *row = request->values;
	size_t length = table->row_length;

	memset(sums, 0, request->index.count * length * sizeof(float));
	for (size_t i = 0; i < request->rows.count; i++, row += ps_row_bytes(table))
		ps_reduce(sums + numbers[i] * length, row, length, table->type, TIL_PS_REDUCE_SUM);
	for (uint32_t number = 0; number < request->index.count; number++)
		ps_narrow(rows_at[number], sums + number * length, length, table->type);
}

/* Finite rows may still add up to an infinity. */
static int check_sums(const struct til_ps_request *request, uint8_t *const *rows_at)
{
	const struct til_ps_table *table = request->table;

	for (uint32_t number = 0; number < request->index.count; number++)
		if (ps_check_finite(table, rows_at[number], table->spec.options.row_length))
			return til_fail(-EDOM,
			                "the rows of id %" PRIu64
			                " in a push to table \"%s\" have no finite sum; nothing was sent",
			                ((const uint64_t *)request->index.ids.data)[number], table->spec.name);
	return 0;
}

static int stage_push(struct til_ps_request *request)
{
	const struct til_ps_table_options *table = &request->table->spec.options;
	bool widens = ps_state_type(table->type) != table->type && request->operation != TIL_PS_SET;
	size_t count = request->rows.count, row_bytes = ps_row_bytes(table);
	uint8_t **rows_at;
	uint32_t *numbers;

	ps_id_index_clear(&request->index);
	if (ps_id_index_reserve(&request->index, count) ||
	    ps_buffer_reserve(&request->scratch,
	                      count * (sizeof(*rows_at) + sizeof(*numbers) + (widens ? 2 * row_bytes : 0))))
		return -ENOMEM;
	rows_at = request->scratch.data;
	numbers = (uint32_t *)(rows_at + count);
	for (size_t i = 0; i < count; i++)
		numbers[i] = ps_id_index_add(&request->index, ps_id_at(request->rows.ids, i));
	request->pushed_bytes = request->index.count * (sizeof(uint64_t) + row_bytes);
	if (ps_buffer_reserve(&request->staged, request->pushed_bytes))
		return -ENOMEM;
	place_ids(request, rows_at);
	if (widens && request->index.count < count)
		place_narrow_rows(request, numbers, rows_at, (float *)(numbers + count));
	else
		place_rows(request, numbers, rows_at);
	if (request->index.count < count && request->operation & TIL_PS_PUSH && ps_table_checks_values(request->table))
		return check_sums(request, rows_at);
	return 0;
}

/* For a pull or a deletion. */
static inline int sort_ids(struct til_ps_request *request)
{
	uint32_t shards = request->worker->options.shard_count;
	struct id_counts *counts = request->counts.data;
	size_t count = request->rows.count;
	uint64_t *ids, start = 0;
	uint32_t *places;

	if (shards == 1) {
		counts[0].pulled = (uint32_t)count;
		return 0;
	}
	if (ps_buffer_reserve(&request->sorted, count * (sizeof(*ids) + sizeof(*places))))
		return -ENOMEM;
	ids = request->sorted.data;
	places = (uint32_t *)(ids + count);
	for (size_t i = 0; i < count; i++)
		counts[ps_shard_of_id(ps_id_at(request->rows.ids, i), shards)].pulled++;
	for (uint32_t shard = 0; shard < shards; start += counts[shard++].pulled)
		counts[shard].start = start;
	for (size_t i = 0; i < count; i++) {
		uint64_t id = ps_id_at(request->rows.ids, i), at = counts[ps_shard_of_id(id, shards)].start++;

		ids[at] = id;
		places[at] = (uint32_t)i;
	}
	return 0;
}

static void deliver_rows(struct ps_subrequest *sub, const uint8_t *data, size_t bytes)
{
	size_t row_bytes = ps_row_bytes(&sub->request->table->spec.options), within;
	const uint32_t *place;
	uint8_t *result = sub->result;

	if (!sub->places) {
		memcpy(result + sub->rx.received, data, bytes);
		return;
	}
	place = sub->places + sub->rx.received / row_bytes;
	for (within = sub->rx.received % row_bytes; bytes; within = 0) {
		size_t taken = til_min(bytes, row_bytes - within);

		copy_row(result + *place++ * row_bytes + within, data, taken);
		data += taken;
		bytes -= taken;
	}
}

/* Rounds, clocks and an optimizer's step count advance with each push, even on a shard that holds none of its ids. */
static bool every_shard_counts(const struct ps_table_spec *spec)
{
	return spec->options.consistency != TIL_PS_ASYNC || ps_steps_matter(spec);
}

static struct ps_subrequest *create_subrequest(struct til_ps_request *request, uint32_t shard, unsigned flags,
                                               uint32_t count, struct til_ps_part body)
{
	enum ps_op op = request->operation == TIL_PS_READ ? PS_OP_READ : PS_OP_ROWS;
	struct ps_subrequest *sub = ps_subrequest_create(request, shard, op, request->table->id);

	if (sub) {
		sub->header.flags = (uint8_t)flags;
		sub->header.round = request->table->pushes;
		sub->header.count = count;
		sub->header.bytes = body.bytes;
		sub->body[0] = body;
	}
	return sub;
}

static int issue_pushes(struct til_ps_request *request)
{
	const struct til_ps_table_options *table = &request->table->spec.options;
	const struct id_counts *counts = request->counts.data;
	unsigned operation = request->operation & ~(unsigned)TIL_PS_PULL;
	bool to_all = operation == TIL_PS_PUSH && every_shard_counts(&request->table->spec);
	uint64_t at = 0;

	for (uint32_t shard = 0; shard < request->worker->options.shard_count; shard++) {
		struct til_ps_part body = {NULL, counts[shard].pushed * (sizeof(uint64_t) + ps_row_bytes(table))};
		struct ps_subrequest *sub;

		if (body.bytes)
			body.data = (uint8_t *)request->staged.data + at;
		else if (!to_all)
			continue;
		sub = create_subrequest(request, shard, operation, counts[shard].pushed, body);
		if (!sub)
			return -ENOMEM;
		ps_subrequest_send(sub);
		at += body.bytes;
	}
	request->table->pushes += operation == TIL_PS_PUSH;
	return 0;
}

/* @at is the place of its first id among the sorted ones. */
static void expect_rows(struct ps_subrequest *sub, uint64_t at)
{
	struct til_ps_request *request = sub->request;
	const uint64_t *sorted = request->sorted.data;

	sub->header.flags = PS_FLAG_PULL | (request->changes_table ? PS_FLAG_AFTER_PUSH : 0);
	sub->result = request->result;
	sub->rx.result_bytes = sub->header.count * ps_row_bytes(&request->table->spec.options);
	sub->places =
	        request->worker->options.shard_count > 1 ? (const uint32_t *)(sorted + request->rows.count) + at : NULL;
	ps_subrequest_expect_sends(sub, sub->rx.result_bytes);
	ps_observer_ask_for_round(sub);
}

/* Send each shard its ids, to pull (PS_OP_ROWS) or to delete. */
static int issue_ids(struct til_ps_request *request, enum ps_op op)
{
	uint32_t shards = request->worker->options.shard_count;
	const struct id_counts *counts = request->counts.data;
	const uint64_t *ids = shards > 1 ? request->sorted.data : request->rows.ids;
	uint64_t at = 0;

	for (uint32_t shard = 0; shard < shards; at += counts[shard++].pulled) {
		uint32_t count = counts[shard].pulled;
		struct ps_subrequest *sub;

		if (!count)
			continue;
		sub = create_subrequest(request, shard, 0, count,
		                        (struct til_ps_part){(void *)(ids + at), count * sizeof(uint64_t)});
		if (!sub)
			return -ENOMEM;
		if (op == PS_OP_ROWS)
			expect_rows(sub, at);
		else
			sub->header.op = (uint8_t)op;
		ps_subrequest_send(sub);
	}
	return 0;
}

/* In a push-pull the pull follows the push on each connection, and the shard holds it for as long as it must. */
static int issue_rows(struct til_ps_request *request)
{
	int status = request->changes_table ? issue_pushes(request) : 0;

	return !status && request->operation & TIL_PS_PULL ? issue_ids(request, PS_OP_ROWS) : status;
}

static int check_rows(const struct til_ps_request *request)
{
	const struct til_ps_table *table = request->table;
	size_t count = request->rows.count;

	if (count > PS_MAX_IDS)
		return til_fail(-EINVAL, "%zu ids are more than the %u that one request holds; split it", count,
		                PS_MAX_IDS);
	if (count && (!request->rows.ids || (request->changes_table && !request->values) ||
	              (request->operation & TIL_PS_PULL && !request->result)))
		return til_fail(-EINVAL, "a request on table \"%s\" has a NULL buffer", table->spec.name);
	if (ps_worker_is_device_memory(table->worker, request->rows.ids, 1) ||
	    ps_worker_is_device_memory(table->worker, request->values, 1) ||
	    ps_worker_is_device_memory(table->worker, request->result, 1))
		return til_fail(
		        -EINVAL,
		        "ids and rows of table \"%s\" are sorted by the CPU, so they cannot be in device memory",
		        table->spec.name);
	if (count && request->operation & TIL_PS_PUSH)
		return ps_check_finite(table, request->values, count * table->spec.options.row_length);
	return 0;
}

static inline int clear_counts(struct til_ps_request *request)
{
	size_t bytes = request->worker->options.shard_count * sizeof(struct id_counts);
	int status = ps_buffer_reserve(&request->counts, bytes);

	if (!status)
		memset(request->counts.data, 0, bytes);
	return status;
}

int ps_prepare_rows(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                    const uint64_t *ids, size_t count, const void *rows, void *result)
{
	static const struct ps_request_kind kind = {"a request", issue_rows, .end = ps_request_forget_sends,
	                                            .deliver = deliver_rows};
	int status = ps_check_operation(table, true, operation);

	request->kind = &kind;
	request->table = table;
	request->operation = operation;
	request->changes_table = operation != TIL_PS_PULL && operation != TIL_PS_READ;
	request->rows.ids = ids;
	request->rows.count = count;
	request->values = rows;
	request->result = result;
	if (!status)
		status = check_rows(request);
	if (!status)
		status = clear_counts(request);
	if (status)
		return status;
	if (count && request->changes_table)
		status = stage_push(request);
	if (!status && count && operation & TIL_PS_PULL) {
		request->pulled_bytes = count * ps_row_bytes(&table->spec.options);
		status = sort_ids(request);
	}
	return status;
}

static int issue_deletions(struct til_ps_request *request)
{
	return issue_ids(request, PS_OP_DELETE);
}

int ps_prepare_delete(struct til_ps_request *request, struct til_ps_table *table, const uint64_t *ids, size_t count)
{
	static const struct ps_request_kind kind = {"a deletion", issue_deletions};
	int status = ps_check_operation(table, true, TIL_PS_SET);

	request->kind = &kind;
	request->table = table;
	request->rows.ids = ids;
	request->rows.count = count;
	request->values = request->result = NULL;
	if (status || (status = check_rows(request)) || (status = clear_counts(request)))
		return status;
	request->changes_table = true;
	return count ? sort_ids(request) : 0;
}
