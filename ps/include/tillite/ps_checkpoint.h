/**
 * @file Checkpoints of every table and its optimizer state, written to `checkpoint-dir` while serving continues.
 *
 * A job started with that setting restores the newest whole checkpoint there.
 */
#ifndef TILLITE_PS_CHECKPOINT_H
#define TILLITE_PS_CHECKPOINT_H

#include <tillite/ps.h>

#define TIL_PS_POSITION_MAX 4096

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
