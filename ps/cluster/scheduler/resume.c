/* Takes over the workers' positions and states from the checkpoint that a starting job has found. */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

bool ps_position_set(struct ps_position *position, const void *data, size_t bytes)
{
	void *copy = bytes ? malloc(bytes) : NULL;

	if (bytes && !copy)
		return false;
	if (bytes)
		memcpy(copy, data, bytes);
	free(position->data);
	*position = (struct ps_position){copy, bytes};
	return true;
}

/*
 * Sync rounds need every initial worker at one step, so those without a saved position share the first one that was
 * saved. Returns its rank, or -1 if they get none.
 */
static int find_shared_position(const struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;
	bool has_sync = false;

	for (uint32_t index = 0; index < restored->table_count; index++)
		has_sync |= restored->tables[index].options.consistency == TIL_PS_SYNC;
	for (uint32_t rank = 0; has_sync && rank < restored->worker_count; rank++)
		if (restored->positions[rank].bytes)
			return (int)rank;
	return -1;
}

static int restore_positions(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;
	int shared = find_shared_position(scheduler);
	uint32_t sharing = 0;

	for (uint32_t rank = 0; rank < scheduler->worker_capacity; rank++) {
		bool is_saved = rank < restored->worker_count && restored->positions[rank].bytes;
		bool shares = !is_saved && shared >= 0 && rank < scheduler->worker_count;

		if (rank >= restored->worker_count && !shares)
			break;
		const struct ps_position *position = &restored->positions[shares ? (uint32_t)shared : rank];

		sharing += shares;
		scheduler->workers[rank].step = restored->step;
		if (position->bytes > TIL_PS_POSITION_MAX ||
		    !ps_position_set(&scheduler->workers[rank].position, position->data, position->bytes))
			return til_fail(-ENOMEM, "cannot resume: no room for worker %u's position", rank);
	}
	if (sharing)
		til_log(TIL_LOG_INFO,
		        "the checkpoint has %u of the job's %u workers; the others resume at worker %d's position",
		        scheduler->worker_count - sharing, scheduler->worker_count, shared);
	return 0;
}

void ps_resume_disk_done(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_summary *restored = &scheduler->restored;

	if (scheduler->disk.status < 0) {
		ps_scheduler_fail(scheduler, scheduler->disk.status, "%s", scheduler->disk.why);
		return;
	}
	if (restore_positions(scheduler)) {
		ps_scheduler_fail(scheduler, -ENOMEM, "%s", til_last_error());
		return;
	}
	ps_states_restore(scheduler);
	scheduler->checkpointer.last_number = restored->number;
	scheduler->checkpointer.saved_number = restored->number;
	if (restored->number)
		til_log(TIL_LOG_INFO, "resuming from checkpoint %llu, at step %llu, in %s",
		        (unsigned long long)restored->number, (unsigned long long)restored->step,
		        scheduler->config.checkpoints.dir);
	ps_startup_welcome(scheduler);
}
