/* Starting requests and waiting for them, whatever their kind. */
#include "node/node.h"

int ps_node_begin(struct til_ps *ps, struct til_ps_request **request)
{
	int status = ps_node_check(ps, TIL_PS_WORKER);

	*request = NULL;
	if (status)
		return status;
	ps_loop_lock(ps->loops);
	*request = ps_request_create(ps->loops->worker);
	if (*request)
		return 0;
	ps_loop_unlock(ps->loops);
	return -ENOMEM;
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
	ps_loop_unlock(loop);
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
	struct ps_wait wait = {has_ended, request, .wait_ns = TIL_NEVER, .interruptible = &ps->options};
	int status = prepared;

	if (status)
		ps_request_discard(request);
	else
		status = ps_request_submit(request, &plain, true);
	if (!status) {
		ps_loop_flush(ps->loops);
		/* The caller has no handle to wait on again, and its memory must be free on return. */
		if (ps_loop_wait(ps->loops, &wait)) {
			ps_request_cancel(request, -EINTR, "the wait was interrupted");
			wait.interruptible = NULL;
			ps_loop_wait(ps->loops, &wait);
		}
		status = ps_request_collect(request);
	}
	ps_loop_unlock(ps->loops);
	return status;
}

int til_ps_wait_for(struct til_ps_request *request, uint64_t wait_ns)
{
	struct til_ps *ps = request ? node_of(request) : NULL;
	struct ps_wait wait = {has_ended, request, .wait_ns = wait_ns};
	int status = ps_node_check(ps, 0);

	if (status || !ps)
		return status;
	wait.interruptible = &ps->options;
	ps_loop_lock(ps->loops);
	status = ps_loop_wait(ps->loops, &wait);
	if (!status)
		status = ps_request_collect(request);
	else if (status == -EAGAIN)
		til_fail(status, "the request is still running");
	ps_loop_unlock(ps->loops);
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

	condition->held = condition->ready(condition->context);
	return condition->held || atomic_load_explicit(&condition->ps->failed, memory_order_relaxed);
}

int til_ps_wait_until(struct til_ps *ps, bool (*ready)(void *context), void *context, uint64_t wait_ns)
{
	struct condition condition = {ps, ready, context};
	struct ps_wait wait = {holds_or_job_failed, &condition, true, wait_ns};
	int status = ps_node_check(ps, 0);

	if (status)
		return status;
	if (!ready || !ps->loops)
		return til_fail(-EINVAL, "til_ps_wait_until() needs a condition, and a worker's or server's handle");
	if (ready(context))
		return 0;
	wait.interruptible = &ps->options;
	ps_loop_lock(ps->loops);
	status = ps_loop_wait(ps->loops, &wait);
	ps_loop_unlock(ps->loops);
	if (status == -EAGAIN)
		return til_fail(status, "the condition does not hold yet");
	return status || condition.held ? status : ps_member_status(ps->member);
}

void til_ps_wake(struct til_ps *ps)
{
	if (!ps || ps->forked || !ps->loops)
		return;
	if (ps_handling_loop) {
		ps_loop_notify(ps_handling_loop);
		return;
	}
	ps_loop_lock(ps->loops);
	ps_loop_notify(ps->loops);
	ps_loop_unlock(ps->loops);
}

const struct til_histogram *til_ps_latency(const struct til_ps *ps)
{
	static const struct til_histogram none;

	return ps->options.roles & TIL_PS_WORKER ? &ps_worker_figures(ps->loops->worker)->latency : &none;
}
