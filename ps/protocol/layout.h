/* How tables and collectives are divided among shards. Every process must compute the same layout. */
#ifndef PS_LAYOUT_H
#define PS_LAYOUT_H

#include "protocol/message.h"
#include "protocol/placement.h"
#include "protocol/table_spec.h"

#define PS_CHUNK_BYTES 65536u
#define PS_MAX_ROW_BYTES 65536u
/* The most ids that a shard handles in one slice of its loop. */
#define PS_SLICE_IDS 256u
#define PS_BATCH_BYTES 16384u
#define PS_SMALLEST_SHARE_BYTES 2048u
#define PS_FEW_SHARES 2u

static inline bool ps_updates_whole_rows(const struct til_ps_table_options *table)
{
	return table->optimizer.rule == TIL_PS_ROWWISE_ADAGRAD;
}

static inline size_t ps_row_bytes(const struct til_ps_table_options *table)
{
	return table->row_length * ps_type_size(table->type);
}

/* Elements per chunk of a dense table. */
static inline uint64_t ps_chunk_length(const struct til_ps_table_options *table)
{
	uint64_t length = PS_CHUNK_BYTES / ps_type_size(table->type);

	return ps_updates_whole_rows(table) ? length - length % table->row_length : length;
}

static inline struct ps_range ps_table_range(const struct til_ps_table_options *table, uint32_t id, uint32_t shard,
                                             uint32_t shard_count)
{
	return ps_dense_range(table->length, ps_chunk_length(table), id, shard, shard_count);
}

/* Answers may be sent straight from such a table's values, and only a set knows how to change them meanwhile. */
static inline bool ps_imports_values_by_set(const struct til_ps_table_options *table)
{
	return table->length && ps_state_type(table->type) == table->type;
}

/* How many rows are in one batch of a push: a power of two. A batch holds its ids, then their rows. */
static inline uint32_t ps_batch_rows(size_t row_bytes)
{
	uint32_t rows = PS_SLICE_IDS;

	while (rows > 1 && rows * row_bytes > PS_BATCH_BYTES)
		rows /= 2;
	return rows;
}

/* Share @index of @count, of a collective of @length elements of @size bytes. The last ones may be empty. */
static inline struct ps_range ps_collective_range(uint64_t length, size_t size, uint32_t index, uint32_t count)
{
	size_t chunk_bytes = PS_CHUNK_BYTES;

	/* Use smaller chunks for a small collective, which is quicker when a few shards work on it at once. */
	while (chunk_bytes > PS_SMALLEST_SHARE_BYTES && PS_FEW_SHARES * chunk_bytes > length * size)
		chunk_bytes /= 2;
	return ps_dense_range(length, chunk_bytes / size, 0, index, count);
}

#endif
