/* Requests that overwrite some of a table's items, with their optimizer state. They take no part in rounds. */
#include "server/replica/replica.h"

#include "store/frozen.h"
#include <inttypes.h>
#include <string.h>

enum {
	MOST_BYTES = 2 << 20 /* A worker sends less: see ps_item_block_init(). */
};

/* A sparse store notes its changed rows by itself. */
static void log_items(const struct ps_table *table, const struct ps_layout *layout, uint64_t first_item, uint64_t count)
{
	uint64_t own_first = ps_store_place(table->store)->range.begin / layout->item_length;
	uint64_t begin = til_max(first_item, own_first);
	uint64_t end = til_min(first_item + count, own_first + ps_dense_item_count(table->store));

	if (begin < end)
		ps_log_items(table, begin - own_first, end - begin);
}

static void apply(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	struct ps_layout layout = ps_layout_of(ps_store_spec(table->store));
	struct ps_import_prefix prefix;
	char *next = (char *)exchange->owned.data + sizeof(prefix);
	struct ps_item_block block = {.count = exchange->header.count, .ids = (uint64_t *)next};

	memcpy(&prefix, exchange->owned.data, sizeof(prefix));
	next += table->options.length ? 0 : block.count * sizeof(uint64_t);
	for (uint32_t i = 0; i < layout.column_count; next += block.count * layout.columns[i++].bytes)
		block.columns[i] = next;
	if (ps_imports_values_by_set(&table->options))
		block.columns[0] = NULL;
	if (prefix.steps && prefix.steps <= INT64_MAX && !ps_store_usage(table->store).steps)
		ps_store_set_steps(table->store, prefix.steps);

	int status = ps_store_import(table->store, &block, til_min(prefix.first_item, PS_LENGTH_MAX));

	if (table->shard->log && table->options.length)
		log_items(table, &layout, til_min(prefix.first_item, PS_LENGTH_MAX), block.count);
	if (status)
		ps_exchange_fail(exchange, status, "%s", til_last_error());
	else
		ps_exchange_finish(exchange);
}

void ps_import_begin(struct ps_exchange *exchange)
{
	const struct ps_header *header = &exchange->header;
	const struct ps_table *known = ps_shard_table(exchange->connection->shard, header->target);
	struct ps_table *table = ps_table_of(exchange, known && !known->options.length);

	if (!table)
		return;

	size_t item_bytes =
	        ps_layout_of(ps_store_spec(table->store)).item_bytes + (table->options.length ? 0 : sizeof(uint64_t));

	if (header->count > MOST_BYTES / item_bytes ||
	    header->bytes != sizeof(struct ps_import_prefix) + header->count * item_bytes) {
		ps_exchange_fail(exchange, -EPROTO, "%" PRIu64 " items in %" PRIu64 " bytes do not fit table \"%s\"",
		                 header->count, header->bytes, table->name);
		return;
	}
	exchange->body.on_data = ps_rows_receive_ids;
	exchange->body.on_end = apply;
}
