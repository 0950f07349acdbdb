/* Requests that overwrite some of a table's items, with their optimizer state. */
#include "worker/state.h"

#include "store/frozen.h"

static int issue_import(struct til_ps_request *request)
{
	const struct til_ps_part *bodies = request->counts.data;
	const struct ps_table_spec *spec = &request->table->spec;
	size_t item_bytes = ps_layout_of(spec).item_bytes + (ps_spec_is_sparse(spec) ? sizeof(uint64_t) : 0);

	for (uint32_t shard = 0; shard < request->worker->options.shard_count; shard++) {
		if (!bodies[shard].bytes)
			continue;

		struct ps_subrequest *sub = ps_subrequest_create(request, shard, PS_OP_IMPORT, request->table->id);

		if (!sub)
			return -ENOMEM;
		sub->header.count = (bodies[shard].bytes - sizeof(struct ps_import_prefix)) / item_bytes;
		sub->header.bytes = bodies[shard].bytes;
		sub->body[0] = bodies[shard];
		ps_subrequest_send(sub);
	}
	return 0;
}

static uint8_t *stage_rows(uint8_t *to, const struct ps_layout *layout, const struct ps_item_block *block,
                           uint32_t shard, uint32_t shard_count)
{
	for (uint32_t column = 0; column <= layout->column_count; column++) {
		const char *from = column ? block->columns[column - 1] : (const char *)block->ids;
		size_t bytes = column ? layout->columns[column - 1].bytes : sizeof(uint64_t);

		for (size_t i = 0; i < block->count; i++)
			if (ps_shard_of_id(block->ids[i], shard_count) == shard)
				to = mempcpy(to, from + i * bytes, bytes);
	}
	return to;
}

/* Narrows @prefix to the items that lie in @range. */
static uint8_t *stage_range(uint8_t *to, const struct ps_layout *layout, const struct ps_item_block *block,
                            struct ps_range range, struct ps_import_prefix *prefix)
{
	uint64_t begin = til_max(range.begin / layout->item_length, prefix->first_item);
	uint64_t end = til_min(range.end / layout->item_length, prefix->first_item + block->count);

	for (uint32_t i = 0; begin < end && i < layout->column_count; i++)
		to = mempcpy(to, block->columns[i] + (begin - prefix->first_item) * layout->columns[i].bytes,
		             (end - begin) * layout->columns[i].bytes);
	prefix->first_item = begin;
	return to;
}

int ps_prepare_import(struct til_ps_request *request, struct til_ps_table *table, const struct ps_import_prefix *prefix,
                      const struct ps_item_block *block)
{
	static const struct ps_request_kind kind = {"an import", issue_import};
	uint32_t shards = request->worker->options.shard_count;
	struct ps_layout layout = ps_layout_of(&table->spec);

	request->kind = &kind;
	request->table = table;
	request->changes_table = true;
	if (ps_buffer_reserve(&request->counts, shards * sizeof(struct til_ps_part)) ||
	    ps_buffer_reserve(&request->staged,
	                      shards * sizeof(*prefix) + block->count * (layout.item_bytes + sizeof(uint64_t))))
		return -ENOMEM;

	struct til_ps_part *bodies = request->counts.data;
	uint8_t *body = request->staged.data;

	for (uint32_t shard = 0; shard < shards; body += bodies[shard++].bytes) {
		struct ps_import_prefix own = *prefix;
		uint8_t *items = body + sizeof(own);
		uint8_t *end =
		        ps_spec_is_sparse(&table->spec)
		                ? stage_rows(items, &layout, block, shard, shards)
		                : stage_range(items, &layout, block,
		                              ps_table_range(&table->spec.options, table->id, shard, shards), &own);

		memcpy(body, &own, sizeof(own));
		bodies[shard] = (struct til_ps_part){body, end > items || own.steps ? (size_t)(end - body) : 0};
	}
	return 0;
}
