/* Starting requests and waiting for them, whatever their kind. */
#include "node/node.h"

static inline int begin_as(struct til_ps *ps, unsigned roles, struct til_ps_request **request)
{
	int status = ps_node_check(ps, roles);

	*request = NULL;
	if (status)
		return status;
	til_progress_lock(ps->loops->progress);
	*request = ps_request_create(ps->loops->worker);
	if (*request)
		return 0;
	til_progress_unlock(ps->loops->progress);
	return -ENOMEM;
}

int ps_node_begin(struct til_ps *ps, struct til_ps_request **request)
{
	return begin_as(ps, TIL_PS_WORKER, request);
}

int ps_node_begin_on(const struct til_ps_table *table, struct til_ps_request **request)
{
	return begin_as(table ? ps_table_host(table) : NULL, PS_CLIENT_ROLES, request);
}

static struct til_ps *node_of(const struct til_ps_request *request)
{
	return ps_request_host(request);
}

int ps_node_launch(struct til_ps_request *request, int prepared, const struct til_ps_how *given,
                   struct til_ps_request **handle)
{
	struct ps_loop *loop = node_of(request)->loops;
	struct til_ps_how how = {0};
	int status = prepared;

	if (given && given->size == sizeof(how))
		how = *given;
	else if (!status && given && (given->size || given->priority || given->timeout_ns || given->done))
		status = til_options_copy(&how, sizeof(how), given, "til_ps_how");
	if (status)
		ps_request_discard(request);
	else
		status = ps_request_submit(request, &how, handle);
	if (!status && handle)
		*handle = request;
	if (!status)
		ps_loop_hand_off(loop);
	til_progress_unlock(loop->progress);
	return status;
}

static bool has_ended(void *request)
{
	return ps_request_has_ended(request);
}

int ps_node_run(struct til_ps_request *request, int prepared)
{
	static const struct til_ps_how plain;
	struct til_ps *ps = node_of(request);
	struct til_wait wait = {has_ended, request, .timeout_ns = TIL_NEVER, .interruptible = true};
	int status = prepared;

	if (status)
		ps_request_discard(request);
	else
		status = ps_request_submit(request, &plain, true);
	if (!status) {
		ps_loop_flush(ps->loops);
		/* Interrupted: cancel and wait again, since the caller has no handle and may reuse its buffers. */
		if (til_progress_wait(ps->loops->progress, &wait)) {
			ps_request_cancel(request, -EINTR, "the wait was interrupted");
			wait.interruptible = false;
			til_progress_wait(ps->loops->progress, &wait);
		}
		status = ps_request_collect(request);
	}
	til_progress_unlock(ps->loops->progress);
	return status;
}

int til_ps_wait_for(struct til_ps_request *request, uint64_t wait_ns)
{
	struct til_ps *ps = request ? node_of(request) : NULL;
	struct til_wait wait = {has_ended, request, wait_ns, .interruptible = true};
	int status = ps_node_check(ps, 0);

	if (status || !ps)
		return status;
	til_progress_lock(ps->loops->progress);
	status = til_progress_wait(ps->loops->progress, &wait);
	if (!status)
		status = ps_request_collect(request);
	else if (status == -EAGAIN)
		til_fail(status, "the request is still running");
	til_progress_unlock(ps->loops->progress);
	return status;
}

int til_ps_wait(struct til_ps_request *request)
{
	return til_ps_wait_for(request, TIL_NEVER);
}

struct condition {
	struct til_ps *ps;
	bool (*ready)(void *context);
	void *context;
	bool held;
};

static bool holds_or_job_failed(void *context)
{
	struct condition *condition = context;

	PS_CALL_BACK(condition->ps->member, condition->held = condition->ready(condition->context));
	return condition->held || atomic_load_explicit(&condition->ps->failed, memory_order_relaxed);
}

/* @unlocked calls the condition without the loop's lock, as the user's code needs. */
static int await_condition(struct condition *condition, uint64_t wait_ns, bool unlocked)
{
	struct til_progress *progress = condition->ps->loops->progress;
	struct til_wait wait = {holds_or_job_failed, condition, wait_ns, .interruptible = true, .unlocked = unlocked};

	til_progress_lock(progress);
	int status = til_progress_wait(progress, &wait);

	til_progress_unlock(progress);
	return status;
}

int ps_node_await(struct til_ps *ps, bool (*ready)(void *context), void *context, const char *what)
{
	uint64_t timeout_ns = ps_setting_ns(ps->settings, "timeout");
	int status = await_condition(&(struct condition){ps, ready, context}, timeout_ns, false);

	if (status == -EAGAIN)
		return til_fail(-ETIMEDOUT, "timed out after %g s, waiting for %s; the `timeout` setting allows more",
		                ps_seconds(timeout_ns), what);
	return status ? status : ps_member_status(ps->member);
}

int til_ps_wait_until(struct til_ps *ps, bool (*ready)(void *context), void *context, uint64_t wait_ns)
{
	struct condition condition = {ps, ready, context};
	int status = ps_node_check(ps, 0);

	if (status)
		return status;
	if (!ready || !ps->loops)
		return til_fail(-EINVAL, "til_ps_wait_until() needs a condition, and a worker's or server's handle");
	if (holds_or_job_failed(&condition) && condition.held)
		return 0;
	status = await_condition(&condition, wait_ns, true);
	if (status == -EAGAIN)
		return til_fail(status, "the condition does not hold yet");
	return status || condition.held ? status : ps_member_status(ps->member);
}

void til_ps_wake(struct til_ps *ps)
{
	if (!ps || ps->forked || !ps->loops)
		return;
	if (ps_handling_loop) {
		til_progress_wake(ps_handling_loop->progress, TIL_WAKE_ALL);
		return;
	}
	til_progress_lock(ps->loops->progress);
	til_progress_wake(ps->loops->progress, TIL_WAKE_ALL);
	til_progress_unlock(ps->loops->progress);
}

const struct til_histogram *til_ps_latency(const struct til_ps *ps)
{
	static const struct til_histogram none;

	return ps->options.roles & PS_CLIENT_ROLES ? &ps_worker_stats(ps->loops->worker)->latency : &none;
}
