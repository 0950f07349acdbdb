/* A checkpoint's manifest, parsed and checked. docs/checkpoints.md specifies the format. */
#ifndef PS_MANIFEST_H
#define PS_MANIFEST_H

#include "checkpoint.h"
#include "folder.h"
#include "safetensors.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#define PS_MANIFEST_FORMAT "tillite-checkpoint"
#define PS_MANIFEST_VERSION 2 /* The newest that this release reads. */
#define PS_CHECKSUM_DIGITS 16

/* What one shard saved of one table. */
struct ps_part {
	uint32_t shard;
	uint64_t first_item;
	uint64_t item_count;
	uint64_t offsets[PS_TENSORS_MAX]; /* In the shard's file. */
	uint64_t steps;
	double learning_rate;
	uint64_t checksums[PS_TENSORS_MAX];
};

struct ps_saved_table {
	struct ps_table_spec spec;
	struct til_ps_table_options named_options;
	struct til_ps_saved_table view;
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
	uint32_t part_count;
	struct ps_part *parts; /* A dense table's by first item; a sparse one's by shard. */
};

struct ps_saved_shard {
	uint64_t bytes;
	uint64_t header_bytes;
	uint64_t header_checksum;
	uint64_t listed_bytes; /* The header and the parts. */
	struct ps_tensor_cursor cursor;
	bool is_held; /* ps_checkpoint_open() has opened its file, as @held_fd. */
	int held_fd;
};

struct ps_saved_state {
	uint32_t file;  /* The lowest rank that has these bytes, after which the file is named. */
	uint64_t bytes; /* 0 if the worker has attached nothing. */
	uint64_t checksum;
};

struct til_ps_saved {
	struct til_ps_saved_info info;
	struct ps_position *positions;
	struct ps_saved_state *states;
	struct ps_saved_shard *shards;
	struct ps_saved_table *tables;
	const atomic_bool *cancelled; /* Or NULL. */
	char folder[PATH_MAX];
};

json_t *ps_checksum_to_json(uint64_t checksum);
/* Write into a manifest's first member the checksum of all that follows it. Returns false if it has no such member. */
bool ps_manifest_seal(char *text, size_t bytes);
int ps_manifest_parse(const char *text, size_t bytes, const char *folder, struct til_ps_saved **saved);

/* Open a shard's file, which must have the size that the manifest gives. */
int ps_saved_open_shard(const struct til_ps_saved *saved, uint32_t shard, struct ps_file *file);
/* Check the size and header of every shard's file. */
int ps_saved_verify_headers(const struct til_ps_saved *saved);

/* Reads one tensor of one part, in order. */
struct ps_tensor_reader {
	XXH3_state_t hash;
	const struct ps_file *file;
	const char *table;
	const char *tensor;
	uint64_t offset;
	uint64_t left;
	uint64_t checksum;
};

void ps_tensor_reader_init(struct ps_tensor_reader *reader, const struct ps_file *file,
                           const struct ps_saved_table *table, const struct ps_part *part, uint32_t tensor);
/* The read that takes the last byte checks the checksum. */
int ps_tensor_read(struct ps_tensor_reader *reader, void *to, size_t bytes);

typedef int ps_tensor_sink_fn(void *context, const void *data, size_t bytes);

/* Pass the rest to @sink, a piece at a time. With no sink it is only checked. */
int ps_tensor_drain(struct ps_tensor_reader *reader, ps_tensor_sink_fn *sink, void *context);
/* Pass a whole tensor to @sink, a piece at a time. With no sink it is only checked. */
int ps_saved_stream(const struct til_ps_saved *saved, const struct ps_saved_table *table, uint32_t tensor,
                    ps_tensor_sink_fn *sink, void *context);
/* Or NULL. */
const struct ps_saved_table *ps_saved_find(const struct til_ps_saved *saved, const char *name);

/* state.c */

/* Write the workers' states into @folder, and list them in @manifest. */
int ps_states_write(const struct ps_checkpoint_summary *summary, const char *folder, json_t *manifest);
int ps_states_verify(const struct til_ps_saved *saved);
/* Fill in @states, which has a NULL for each worker. */
int ps_states_load(const struct til_ps_saved *saved, struct ps_state **states);

#endif
