/* The calls that go to the scheduler. */
#include "node/node.h"

int til_ps_barrier_of(struct til_ps *ps, unsigned roles, unsigned calls, uint64_t timeout_ns)
{
	int status = ps_node_check(ps, PS_ALL_ROLES);

	if (status)
		return status;
	if (ps->loops) {
		/* Requests that were to leave with the next burst must not wait behind the barrier. */
		til_progress_lock(ps->loops->progress);
		ps_loop_hand_off_now(ps->loops);
		til_progress_unlock(ps->loops->progress);
	}
	return ps_member_barrier(ps->member, roles, calls, timeout_ns);
}

int til_ps_barrier(struct til_ps *ps)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	return status ? status : til_ps_barrier_of(ps, TIL_PS_WORKER, 0, 0);
}

void til_ps_on_mail(struct til_ps *ps, til_ps_mail_fn *handler, void *context)
{
	if (ps && !ps->forked)
		ps_member_on_mail(ps->member, handler, context);
}

int til_ps_mail(struct til_ps *ps, enum til_ps_role role, int rank, const void *data, size_t bytes)
{
	int status = ps_node_check(ps, PS_ALL_ROLES);

	return status ? status : ps_member_mail(ps->member, role, rank, data, bytes);
}

int til_ps_status(struct til_ps *ps)
{
	return !ps || ps->forked ? ps_node_refuse(ps, 0) : ps_member_status(ps->member);
}

bool til_ps_is_present(struct til_ps *ps, enum til_ps_role role, int rank)
{
	return ps && !ps->forked && ps_member_is_present(ps->member, role, rank);
}

bool til_ps_is_replacement(const struct til_ps *ps)
{
	return ps->info->replacement;
}
