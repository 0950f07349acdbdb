/* A worker's own state: asking the program for it between two steps, and getting it back after a resume. */
#include "node/node.h"

#include <stdlib.h>

/* @is_idle says that the program is not going on to its next step, so a checkpoint must not wait for that. */
static int give_state(struct til_ps *ps, bool is_idle)
{
	struct ps_loop *loop = ps->loops;
	const void *state = NULL;
	size_t bytes = 0;
	int status;

	til_fail(-ECANCELED, "the function given to til_ps_attach() could not save this worker's state");
	PS_CALL_BACK(ps->member, status = ps->save(ps->save_context, &state, &bytes));
	if (status >= 0 && (bytes > TIL_PS_STATE_MAX || (bytes && !state)))
		status = til_fail(-EMSGSIZE, "the attached state is missing, or over the limit of 1 GiB; keep large "
		                             "tensors in tables");
	if (status >= 0)
		ps_member_send_state(ps->member, state, bytes);
	til_progress_lock(loop->progress);
	if (status < 0) {
		ps_worker_state_failed(loop->worker);
	} else {
		bool is_awaited = ps_worker_state_saved(loop->worker, is_idle);

		ps->has_attached = true;
		ps_member_commit_state(ps->member, ps_worker_steps(loop->worker), is_idle, ps->position,
		                       ps->position_bytes);
		if (is_awaited)
			ps_node_reached_step(ps, ps_worker_steps(loop->worker));
	}
	ps_loop_hand_off_now(loop);
	til_progress_unlock(loop->progress);
	return status < 0 ? status : 0;
}

static int lock_saving(struct til_ps *ps)
{
	if (pthread_mutex_lock(&ps->save_lock))
		return til_fail(
		        -EDEADLK,
		        "the function that saves attached state cannot itself attach, step or take a checkpoint");
	return 0;
}

int ps_node_save_state(struct til_ps *ps, bool is_idle)
{
	int status = lock_saving(ps);

	if (status)
		return status;
	status = ps->save ? give_state(ps, is_idle) : 0;
	pthread_mutex_unlock(&ps->save_lock);
	return status;
}

/* Only the thread that trains is known not to be changing the state while it waits. */
int ps_node_waiting(void *context, bool for_checkpoint)
{
	struct til_ps *ps = context;

	til_progress_lock(ps->loops->progress);
	bool is_due = pthread_equal(ps->stepping_thread, pthread_self()) &&
	              ps_worker_awaits_state(ps->loops->worker, for_checkpoint);

	til_progress_unlock(ps->loops->progress);
	return is_due ? ps_node_save_state(ps, true) : 0;
}

int til_ps_attach(struct til_ps *ps, til_ps_save_fn *save, void *context)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	if (status)
		return status;
	if (!save)
		return til_fail(-EINVAL, "til_ps_attach() needs a function");
	if (!*til_settings_text(ps->settings, "checkpoint-dir"))
		return 0;
	if ((status = lock_saving(ps)))
		return status;
	til_ps_save_fn *earlier = ps->save;
	void *earlier_context = ps->save_context;

	til_progress_lock(ps->loops->progress);
	ps->stepping_thread = pthread_self();
	til_progress_unlock(ps->loops->progress);
	ps->save = save;
	ps->save_context = context;
	status = give_state(ps, true);
	if (status) {
		ps->save = earlier;
		ps->save_context = earlier_context;
	}
	pthread_mutex_unlock(&ps->save_lock);
	return status;
}

int til_ps_restored_state(struct til_ps *ps, void **state, size_t *bytes, int *owner)
{
	int status = ps_node_check(ps, TIL_PS_WORKER), unused;

	if (!status && (!state || !bytes))
		return til_fail(-EINVAL, "til_ps_restored_state() needs somewhere to put the state and its size");
	return status ? status : ps_member_fetch_state(ps->member, state, bytes, owner ? owner : &unused);
}

int til_ps_restored_seed(struct til_ps *ps, const char *table, uint64_t *seed)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	if (!status && (!table || !seed))
		return til_fail(-EINVAL, "til_ps_restored_seed() needs a name, and somewhere to put the seed");
	return status || !ps->info->restored_number ? status : ps_member_saved_seed(ps->member, table, seed);
}
