/**
 * @file Checkpoints of every table and its optimizer state, written to `checkpoint-dir` while serving continues.
 *
 * A job started with that setting restores the newest whole checkpoint there.
 */
#ifndef TILLITE_PS_CHECKPOINT_H
#define TILLITE_PS_CHECKPOINT_H

#include <tillite/ps.h>

#define TIL_PS_POSITION_MAX 4096
#define TIL_PS_STATE_MAX (1u << 30)

TIL_BEGIN_DECLS

/**
 * Mark the end of a training step, with this worker's place in its data. Checkpoints of a job with sync tables are
 * cut where all workers have made the same number of steps, so the next step's pushes then wait for the cut.
 * The call itself costs a copy. In a program that never calls it, each push to a sync table counts as a step.
 * A checkpoint waits for the first call only while pushes come less than 2 s apart; a program that is slower than
 * that in its first step should also call it once before the first push.
 */
TIL_API int til_ps_step(struct til_ps *ps, const void *position, size_t bytes);
/**
 * Get the position that this rank last gave til_ps_step() before the checkpoint from which the job resumed.
 * In a job with a sync table, an initial worker that saved none gets that of the lowest rank that did.
 * @return The position's size, or 0 if there is none.
 */
TIL_API size_t til_ps_restored_position(const struct til_ps *ps, const void **position);
/** Get the seed of a table of the checkpoint from which the job resumed. @return 1, or 0 if it has no such table. */
TIL_API int til_ps_restored_seed(struct til_ps *ps, const char *table, uint64_t *seed);

/**
 * Points @p state at this worker's own state, of at most TIL_PS_STATE_MAX bytes, which the library copies before it
 * returns to the program. @return 0, or a negative errno that the library's call then returns; see til_fail().
 */
typedef int til_ps_save_fn(void *context, const void **state, size_t *bytes);

/**
 * Save this worker's own state with every checkpoint, at the same step as the tables.
 *
 * @p save runs on the caller's thread, inside this call, til_ps_checkpoint() and til_ps_close(), and inside
 * til_ps_step() when a checkpoint is due. If one is due while the thread that steps waits in a barrier or in
 * til_ps_checkpoint_wait(), it runs there. So a checkpoint by timer or SIGTERM needs til_ps_step(). Another call
 * replaces the function. In a job without a `checkpoint-dir` it never runs.
 *
 * If the checkpoint that the job resumed has state of this worker, til_ps_step() fails until this has been called.
 */
TIL_API int til_ps_attach(struct til_ps *ps, til_ps_save_fn *save, void *context);
/**
 * Get the state that goes with til_ps_restored_position(). Call it before til_ps_attach().
 * @param state Gets memory to free(), or NULL if there is nothing to restore.
 * @param owner Gets the rank that saved it: the lowest that saved any, if this one did not. May be NULL.
 * @retval -ENODATA The job resumed past step 0, from a checkpoint to which no worker had attached anything.
 */
TIL_API int til_ps_restored_state(struct til_ps *ps, void **state, size_t *bytes, int *owner);

/** Ask for a checkpoint at the next step that all workers can stop at, and return at once. Any node may. */
TIL_API int til_ps_checkpoint_begin(struct til_ps *ps);
/**
 * Wait until the checkpoint that this node asked for is complete on disk. If it fails, the previous one stays valid.
 */
TIL_API int til_ps_checkpoint_wait(struct til_ps *ps);
/** Take a checkpoint and wait until it is complete. Every worker must call it, between the same two steps. */
TIL_API int til_ps_checkpoint(struct til_ps *ps);

TIL_END_DECLS

#endif
