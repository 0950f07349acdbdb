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
#define PS_DELTAS_MAX 64 /* In a row. It bounds the files that a restore opens. */

/* What one shard saved of one table. */
struct ps_part {
	uint32_t shard;
	uint64_t first_item;
	uint64_t item_count;
	uint64_t offsets[PS_TENSORS_MAX]; /* In the shard's file. */
	uint64_t steps;
	double learning_rate;
	uint64_t checksums[PS_TENSORS_MAX];
	bool is_delta; /* Its items are the rows that have changed since the parent checkpoint. */
	uint64_t deleted_count;
	uint64_t live_rows; /* Of a delta: how many rows the shard had. */
};

/* As ps_tensors_of(), with a delta's deleted ids after the rest. */
uint32_t ps_part_tensors(const struct ps_table_spec *spec, const struct ps_part *part,
                         struct til_ps_saved_tensor *tensors);

struct ps_saved_table {
	struct ps_table_spec spec;
	struct til_ps_table_options named_options;
	struct til_ps_saved_table view;
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];
	uint32_t part_count;
	struct ps_part *parts; /* A dense table's by first item; a sparse one's by shard. */
	uint64_t stored_rows; /* In this checkpoint's files. @tensors describe the table as its whole chain gives it. */
	bool is_delta;
	const struct ps_saved_table *base; /* Of a delta: the table in the parent checkpoint. */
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
	uint64_t checksum;      /* Of the manifest. */
	uint64_t parent_number; /* Or 0. */
	uint64_t parent_checksum;
	struct til_ps_saved *parent;  /* Or NULL. It is closed with this one. */
	uint64_t folder_number;       /* 0 if it was opened by its own path. A renamed one has another in @info. */
	const atomic_bool *cancelled; /* Or NULL. */
	char folder[PATH_MAX];
};

json_t *ps_checksum_to_json(uint64_t checksum);
json_t *ps_options_to_json(const struct ps_table_spec *spec);
/* Fill in @spec's options, and check it. */
int ps_options_parse(const json_t *options, struct ps_table_spec *spec);
/* Write into a manifest's first member the checksum of all that follows it. Returns false if it has no such member. */
bool ps_manifest_seal(char *text, size_t bytes);
int ps_manifest_parse(const char *text, size_t bytes, const char *folder, struct til_ps_saved **saved);

/* Read the manifest in @folder, and not those of its chain. */
int ps_saved_open_folder(const char *folder, struct til_ps_saved **saved);
/* Open a shard's file, which must have the size that the manifest gives. */
int ps_saved_open_shard(const struct til_ps_saved *saved, uint32_t shard, struct ps_file *file);
/* Check the size and header of every shard's file, in the whole chain. */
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
/* Pass the ids that a part deletes to @sink, in whole ids. */
int ps_part_stream_deleted(const struct ps_file *file, const struct ps_saved_table *table, const struct ps_part *part,
                           ps_tensor_sink_fn *sink, void *context);
/* Or NULL. */
const struct ps_saved_table *ps_saved_find(const struct til_ps_saved *saved, const char *name);

/* chain.c */

/* Open the checkpoints that @saved builds on, which lie beside it. */
int ps_chain_open(struct til_ps_saved *saved);
/* As ps_saved_stream(), for a delta. It takes about 20 bytes of memory for each id in the chain's deltas. */
int ps_chain_stream(const struct til_ps_saved *saved, const struct ps_saved_table *table, uint32_t tensor,
                    ps_tensor_sink_fn *sink, void *context);
/* Whether a row in the chain of @table, which has expire_after, had expired by the time of @table. */
bool ps_saved_row_is_expired(const struct ps_saved_table *table, uint64_t id, uint32_t last_step);

/* state.c */

/* Write the workers' states into @folder, and list them in @manifest. */
int ps_states_write(const struct ps_checkpoint_summary *summary, const char *folder, json_t *manifest);
int ps_states_verify(const struct til_ps_saved *saved);
/* Fill in @states, which has a NULL for each worker. */
int ps_states_load(const struct til_ps_saved *saved, struct ps_state **states);

#endif
