/* Which shard holds which part of a table. */
#ifndef PS_PLACEMENT_H
#define PS_PLACEMENT_H

#include <stdint.h>
#include <string.h>

/* Ids hash to these, whatever the cluster's shape, and each shard owns a run of them. */
#define PS_VIRTUAL_SHARDS 4096u

/* A half-open range: [begin, end). */
struct ps_range {
	uint64_t begin;
	uint64_t end;
};

/* @ids may be unaligned. */
static inline uint64_t ps_id_at(const void *ids, size_t index)
{
	uint64_t id;

	memcpy(&id, (const char *)ids + index * sizeof(id), sizeof(id));
	return id;
}

/* A bijection. Placement uses the top 12 bits, so a hash table should use the rest. */
static inline uint64_t ps_hash_id(uint64_t id)
{
	id = (id ^ id >> 32) * UINT64_C(0xd6e8feb86659fd93);
	id = (id ^ id >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return id ^ id >> 32;
}

static inline uint32_t ps_shard_of_id(uint64_t id, uint32_t shard_count)
{
	return (uint32_t)(ps_hash_id(id) >> 52) * shard_count / PS_VIRTUAL_SHARDS;
}

/*
 * The elements of a dense tensor on one shard: an even share of its units, of @unit elements each. A tensor of few
 * units lies on few shards, starting from shard @rotation, so that small tensors spread too.
 */
static inline struct ps_range ps_dense_range(uint64_t length, uint64_t unit, uint32_t rotation, uint32_t shard,
                                             uint32_t shard_count)
{
	uint64_t units = (length + unit - 1) / unit;
	uint64_t place = (shard + shard_count - rotation % shard_count) % shard_count;
	uint64_t share = units / shard_count, spare = units % shard_count;
	uint64_t begin = (place * share + (place < spare ? place : spare)) * unit;
	uint64_t end = begin + (share + (place < spare)) * unit;

	return (struct ps_range){begin < length ? begin : length, end < length ? end : length};
}

#endif
