/* Requests on which rows a sparse table has: deleting, counting and listing them. They take no part in rounds. */
#include "server/replica/replica.h"

#include <inttypes.h>
#include <string.h>

static void queue_deletion(struct ps_exchange *exchange)
{
	exchange->offset =
	        exchange->body.progress ? til_min(exchange->body.progress->record.applied, exchange->header.count) : 0;
	ps_exchange_wait(exchange, &exchange->table->deleting);
	ps_shard_schedule_table(exchange->table);
}

void ps_row_set_delete_slice(struct ps_table *table)
{
	struct ps_exchange *exchange = TAILQ_FIRST(&table->deleting);
	size_t count = til_min(exchange->header.count - exchange->offset, ps_batch_rows(table->row_bytes));

	ps_sparse_delete(table->store, (const uint64_t *)exchange->owned.data + exchange->offset, count);
	exchange->offset += count;
	if (exchange->body.progress)
		ps_progress_edit(exchange)->applied = exchange->offset;
	if (exchange->offset == exchange->header.count)
		ps_exchange_finish(exchange);
}

/* Each copy numbers its rows in its own way. So a cursor names its copy, and on another the listing starts again. */
static size_t list(const struct ps_exchange *exchange, uint64_t *next_cursor, uint64_t *ids)
{
	uint64_t epoch = ps_options_of(exchange)->epoch, cursor = exchange->header.count;

	*next_cursor = cursor >> 32 == epoch ? (uint32_t)cursor : UINT64_MAX;

	size_t count = ps_sparse_list(exchange->table->store, next_cursor, PS_LIST_IDS, ids);

	if (*next_cursor)
		*next_cursor |= epoch << 32;
	return count;
}

/* Both answers start with a number: the count, or the cursor that the ids follow. */
static void count_or_list(struct ps_exchange *exchange)
{
	const struct ps_store *store = exchange->table->store;
	bool lists = exchange->header.op == PS_OP_LIST;
	size_t id_count = 0;

	if (ps_buffer_reserve(&exchange->owned, (1 + (lists ? PS_LIST_IDS : 0)) * sizeof(uint64_t))) {
		ps_exchange_fail(exchange, -ENOMEM, "the server is %s", til_last_error());
		return;
	}

	uint64_t *answer = exchange->owned.data;

	if (lists)
		id_count = list(exchange, &answer[0], &answer[1]);
	else
		answer[0] = ps_store_usage(store).rows;
	exchange->reply.bytes = (1 + id_count) * sizeof(uint64_t);
	exchange->sources[0] = (struct til_ps_part){answer, exchange->reply.bytes};
	ps_exchange_finish(exchange);
}

void ps_row_set_begin(struct ps_exchange *exchange)
{
	struct ps_table *table = ps_table_of(exchange, true);
	const struct ps_header *header = &exchange->header;
	uint64_t ids = header->op == PS_OP_DELETE ? header->count : 0;

	if (!table)
		return;
	if (ids > PS_MAX_IDS || header->bytes != ids * sizeof(uint64_t) || (header->op == PS_OP_DELETE && !ids)) {
		ps_exchange_fail(exchange, -EPROTO, "%" PRIu64 " ids in %" PRIu64 " bytes do not fit table \"%s\"", ids,
		                 header->bytes, table->name);
	} else if (ids) {
		exchange->body.on_data = ps_rows_receive_ids;
		exchange->body.on_end = queue_deletion;
	} else {
		exchange->body.on_end = count_or_list;
	}
}
