/* Checkpoints on disk: a folder each, with safetensors files from every shard and a manifest that makes it whole. */
#ifndef PS_CHECKPOINT_H
#define PS_CHECKPOINT_H

#include "store/store.h"
#include <stdatomic.h>

/* A shard's side */

struct ps_snapshot;

/*
 * On the lcore, in microseconds: freeze @stores as they are now. From then on they copy what they are about to
 * change, unless the writer has it already. A store is in one snapshot at a time.
 *
 * It is for checkpoint @number. A store that has tracked its changes since checkpoint @parent gives only those.
 */
int ps_snapshot_cut_after(struct ps_store *const *stores, size_t count, uint64_t number, uint64_t parent,
                          struct ps_snapshot **snapshot);
/*
 * On another thread, whatever the lcore is doing: write the shard's files of checkpoint @number in @dir.
 * @receipt gets the shard's part of the manifest, as JSON, for ps_checkpoint_commit(). The caller frees it.
 */
int ps_snapshot_write(struct ps_snapshot *snapshot, const char *dir, uint64_t number, uint32_t shard, char **receipt);
/* Any thread: make ps_snapshot_write() return soon, with -ECANCELED. */
void ps_snapshot_cancel(struct ps_snapshot *snapshot);
/* On the lcore, once ps_snapshot_write() has returned or if it is never called. The stores must still exist. */
void ps_snapshot_free(struct ps_snapshot *snapshot);

/* Off the lcore, on a new store: load its part of checkpoint @number. Returns 1, or 0 if that has no such table. */
int ps_checkpoint_restore(const char *dir, uint64_t number, struct ps_store *store);

/*
 * Open checkpoint @number and its files, so that it stays readable when the job that wrote it removes it. Loading from
 * it fails with -ECANCELED once @cancelled is true. Close it with til_ps_saved_close().
 */
int ps_checkpoint_open(const char *dir, uint64_t number, const atomic_bool *cancelled, struct til_ps_saved **saved);
/* As ps_checkpoint_restore(), from an open checkpoint. */
int ps_checkpoint_load(const struct til_ps_saved *saved, struct ps_store *store);

/* Check that this host can write to the very folder that the scheduler has locked. */
int ps_checkpoint_check_shared(const char *dir);

/* The scheduler's side */

struct ps_position {
	void *data;
	size_t bytes;
};

/* What a worker has attached. It never changes, and one thread at a time counts its references. */
struct ps_state {
	uint32_t references;
	size_t bytes;
	char data[];
};

/* With one reference, or NULL if memory is short. It copies @data unless that is NULL. */
struct ps_state *ps_state_new(const void *data, size_t bytes);
/* Make @place refer to @state, or to NULL, in place of what it referred to. */
void ps_state_assign(struct ps_state **place, struct ps_state *state);

struct ps_checkpoint_summary {
	uint64_t number; /* From 1. */
	uint64_t parent; /* The checkpoint that the shards' deltas start from, or 0. */
	uint64_t step;
	uint32_t worker_count;
	struct ps_position *positions; /* By rank. */
	struct ps_state **states;      /* By rank, or NULL. */
	uint32_t table_count;
	struct ps_table_spec *tables; /* Filled by ps_checkpoint_newest() only. */
};

/*
 * Make @dir if need be, check that checkpoints can be written there, and lock it against other jobs.
 * Returns the descriptor that holds the lock, for ps_checkpoint_unlock(); -EBUSY if another job has it; or an error.
 */
int ps_checkpoint_lock(const char *dir);
void ps_checkpoint_unlock(int fd);
/* Make the folder for the next checkpoint, clearing away unfinished ones. */
int ps_checkpoint_prepare(const char *dir, uint64_t *number);
/* Returns @last if the next checkpoint should be a delta of that one, and 0 if it should be full. */
uint64_t ps_checkpoint_choose_parent(const char *dir, uint64_t last);
/* Make it whole, atomically and durably, then remove all but the newest @keep and those that they build on. */
int ps_checkpoint_commit(const char *dir, const struct ps_checkpoint_summary *summary, char *const *receipts,
                         uint32_t shard_count, unsigned keep);
/* Remove an unfinished checkpoint's files. Its folder stays, so that its number is not used again. */
void ps_checkpoint_empty(const char *dir, uint64_t number);
/* Remove the folder too. Nobody may be writing to it any longer. */
void ps_checkpoint_discard(const char *dir, uint64_t number);
/* Describe the newest whole checkpoint. Returns 1, or 0 if there is none. */
int ps_checkpoint_newest(const char *dir, struct ps_checkpoint_summary *summary);
void ps_checkpoint_summary_free(struct ps_checkpoint_summary *summary);

#endif
