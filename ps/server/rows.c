/* Requests on sparse tables. Pushes are applied a batch at a time as they arrive, and pulls a slice at a time. */
#include "server/replica/replica.h"

#include "store/reduce.h"
#include <inttypes.h>
#include <string.h>

static size_t entry_bytes(const struct ps_table *table)
{
	return sizeof(uint64_t) + table->row_bytes;
}

static size_t batch_bytes(const struct ps_table *table)
{
	return ps_batch_rows(table->row_bytes) * entry_bytes(table);
}

static size_t wide_row_bytes(const struct ps_table *table)
{
	return table->options.row_length * ps_type_size(ps_state_type(table->options.type));
}

long ps_rows_read(struct ps_exchange *exchange, uint64_t offset, uint8_t *rows)
{
	struct ps_table *table = exchange->table;
	uint64_t first = offset / table->row_bytes;
	size_t count = til_min(exchange->header.count - first, ps_batch_rows(table->row_bytes));
	bool must_exist = table->options.flags & TIL_PS_EVICT && exchange->header.flags & PS_FLAG_AFTER_PUSH;
	uint64_t evictions = must_exist ? ps_store_usage(table->store).evictions : 0;
	const uint64_t *ids = (const uint64_t *)exchange->owned.data + first;
	int status = 0;

	if (exchange->header.op == PS_OP_READ)
		ps_sparse_read(table->store, ids, count, rows);
	else
		status = ps_sparse_pull(table->store, ids, count, rows);

	if (table->shard->log && ps_store_touched(table->store)->index.count)
		ps_log_table_later(table);
	/* A table that has evicted a row is full, so making that row again evicts another. */
	if (!status && must_exist && ps_store_usage(table->store).evictions != evictions)
		return til_fail(
		        -ENOSPC,
		        "table \"%s\" evicted rows of a push-pull before they could be pulled, as shard %u holds "
		        "only %" PRIu64 " rows; raise memory_limit, or push fewer ids at a time",
		        table->name, table->shard->options.index, ps_store_usage(table->store).rows);
	return status ? status : (long)(count * table->row_bytes);
}

static long gather_rows(struct ps_exchange *exchange, uint8_t *block)
{
	return ps_rows_read(exchange, exchange->reply.sent, block);
}

void ps_rows_receive_ids(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	if (ps_buffer_reserve(&exchange->owned, exchange->body.received + bytes))
		ps_exchange_fail(exchange, -ENOMEM, "the server is %s", til_last_error());
	else
		memcpy((uint8_t *)exchange->owned.data + exchange->body.received, data, bytes);
}

static void apply_batch(struct ps_exchange *exchange, uint64_t offset, const uint8_t *batch, size_t bytes)
{
	struct ps_table *table = exchange->table;
	size_t count = bytes / entry_bytes(table);
	const uint8_t *rows = batch + count * sizeof(uint64_t);
	int status = exchange->header.flags & PS_FLAG_SET
	                     ? ps_sparse_set(table->store, batch, count, rows)
	                     : ps_sparse_update(table->store, &exchange->update, batch, count, rows, false);

	(void)offset;
	if (status)
		ps_table_fail_change(exchange, status);
}

static void receive_batches(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	ps_connection_assemble(exchange, data, bytes, batch_bytes(exchange->table), apply_batch);
}

static int add_batch(struct ps_table *table, const uint8_t *batch, size_t bytes)
{
	struct ps_row_round *round = &table->rows;
	const struct til_ps_table_options *options = &table->options;
	size_t count = bytes / entry_bytes(table), wide_bytes = wide_row_bytes(table);
	int status = ps_id_index_reserve(&round->index, count);

	if (!status)
		status = ps_buffer_reserve(&round->sums, (round->index.count + count) * wide_bytes);
	for (size_t i = 0; !status && i < count; i++) {
		const uint8_t *row = batch + count * sizeof(uint64_t) + i * table->row_bytes;
		uint32_t known = round->index.count, number;
		uint8_t *sum;

		number = ps_id_index_add(&round->index, ps_id_at(batch, i));
		sum = (uint8_t *)round->sums.data + number * wide_bytes;
		if (number == known)
			ps_widen(sum, row, options->row_length, options->type);
		else if (number >= round->applied) /* Otherwise an earlier primary has updated the row. */
			ps_reduce(sum, row, options->row_length, options->type, TIL_PS_REDUCE_SUM);
	}
	return status;
}

static void add_arriving_batch(struct ps_exchange *exchange, uint64_t offset, const uint8_t *batch, size_t bytes)
{
	int status = add_batch(exchange->table, batch, bytes);

	(void)offset;
	if (status)
		ps_table_fail_change(exchange, status);
}

static void receive_round_push(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	struct ps_table *table = exchange->table;
	struct ps_row_copy *copy = table->rows.copies ? &table->rows.copies[exchange->connection->rank] : NULL;

	if (!copy) {
		ps_connection_assemble(exchange, data, bytes, batch_bytes(table), add_arriving_batch);
	} else if (ps_buffer_reserve(&copy->batches, copy->bytes + bytes)) {
		ps_table_fail_change(exchange, -ENOMEM);
	} else {
		memcpy((uint8_t *)copy->batches.data + copy->bytes, data, bytes);
		copy->bytes += bytes;
	}
}

void ps_rows_check_round(struct ps_table *table)
{
	if (table->rows.closing || !table->rows.arrived || table->rows.arrived != table->members)
		return;
	table->rows.closing = true;
	ps_shard_schedule_table(table);
}

static void round_push_received(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;

	if (++table->rows.arrived == table->members)
		ps_shard_count_straggler(table->shard, exchange->connection->rank);
	ps_rows_check_round(table);
}

/* Sum one more batch of the buffered pushes, in rank order. Returns 1 if there was one. */
static int sum_next_copy(struct ps_table *table)
{
	struct ps_row_round *round = &table->rows;

	for (; round->copies && round->summed_ranks < table->shard->options.worker_count; round->summed_ranks++) {
		struct ps_row_copy *copy = &round->copies[round->summed_ranks];
		size_t bytes = til_min(copy->bytes - round->summed_bytes, batch_bytes(table));

		if (bytes) {
			int status = add_batch(table, (const uint8_t *)copy->batches.data + round->summed_bytes, bytes);

			round->summed_bytes += bytes;
			return status ? status : 1;
		}
		round->summed_bytes = 0;
	}
	return 0;
}

/* Apply one more slice of the sums. Returns 1 if some are left. */
static int apply_next_sums(struct ps_table *table)
{
	struct ps_row_round *round = &table->rows;
	uint32_t first = round->applied;
	uint32_t count = (uint32_t)til_min(round->index.count - first, ps_batch_rows(table->row_bytes));
	int status = 0;

	ps_table_begin_round_update(table);
	if (count)
		status = ps_sparse_update(table->store, &table->update, (const uint64_t *)round->index.ids.data + first,
		                          count, (const uint8_t *)round->sums.data + first * wide_row_bytes(table),
		                          true);
	round->applied += count;
	if (table->shard->log && round->applied < round->index.count)
		ps_log_round_ids(table, first, count);
	return status ? status : round->applied < round->index.count;
}

void ps_rows_drop_sums(struct ps_table *table)
{
	struct ps_row_round *round = &table->rows;

	for (uint32_t rank = 0; round->copies && rank < table->shard->options.worker_count; rank++)
		round->copies[rank].bytes = 0;
	ps_id_index_truncate(&round->index, round->applied);
	*round = (struct ps_row_round){round->index, round->sums, round->copies, .applied = round->applied};
}

bool ps_rows_close_round(struct ps_table *table)
{
	struct ps_row_round *round = &table->rows;
	int status;

	if (table->missing >= 0)
		return false;
	status = sum_next_copy(table);
	if (!status)
		status = apply_next_sums(table);
	if (status > 0)
		return true;
	table->round_status = (uint8_t)-status;
	if (status)
		ps_exchange_fail_all(&table->pushes, status, til_last_error());
	round->applied = 0;
	ps_rows_drop_sums(table);
	ps_table_end_round(table);
	return false;
}

int ps_rows_init_round(struct ps_table *table, uint32_t workers)
{
	/* Addition is commutative, so the order matters only with three workers or more. */
	if (!(table->options.flags & TIL_PS_DETERMINISTIC) || workers <= 2)
		return 0;
	table->rows.copies = calloc(workers, sizeof(*table->rows.copies));
	return table->rows.copies ? 0 : til_fail(-ENOMEM, "out of memory for table \"%s\"", table->name);
}

void ps_rows_free_round(struct ps_table *table)
{
	for (uint32_t rank = 0; table->rows.copies && rank < table->shard->options.worker_count; rank++)
		ps_buffer_free(&table->rows.copies[rank].batches);
	free(table->rows.copies);
	ps_buffer_free(&table->rows.sums);
	ps_id_index_free(&table->rows.index);
}

static bool is_well_formed(const struct ps_table *table, const struct ps_header *header)
{
	unsigned operation = header->flags & PS_FLAG_OPERATION;

	if (operation != TIL_PS_PUSH && operation != TIL_PS_PULL && operation != TIL_PS_SET)
		return false;
	if (header->op == PS_OP_READ && operation != TIL_PS_PULL)
		return false;
	return header->count <= PS_MAX_IDS &&
	       header->bytes == header->count * (operation == TIL_PS_PULL ? sizeof(uint64_t) : entry_bytes(table));
}

void ps_rows_begin(struct ps_exchange *exchange)
{
	struct ps_table *table = ps_table_of(exchange, true);
	const struct ps_header *header = &exchange->header;

	if (!table)
		return;
	if (!is_well_formed(table, header)) {
		ps_exchange_fail(exchange, -EPROTO, "%" PRIu64 " ids in %" PRIu64 " bytes do not fit table \"%s\"",
		                 header->count, header->bytes, table->name);
	} else if (header->flags & PS_FLAG_PULL) {
		exchange->reply.bytes = header->count * table->row_bytes;
		exchange->reply.gather = gather_rows;
		exchange->body.on_data = ps_rows_receive_ids;
		exchange->body.on_end = ps_table_answer_pull;
	} else if (header->flags & PS_FLAG_SET || table->options.consistency != TIL_PS_SYNC) {
		if (header->flags & PS_FLAG_PUSH)
			ps_exchange_begin_update(exchange, table);
		exchange->body.on_data = receive_batches;
		exchange->body.on_end = ps_table_end_change;
	} else if (ps_table_join_round(exchange)) {
		exchange->body.on_data = receive_round_push;
		exchange->body.on_end = round_push_received;
	}
}
