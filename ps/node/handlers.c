/* Custom logic: calls from the worker, and the two kinds of handler on the server. */
#include "node/node.h"

static int refuse_with_replicas(void)
{
	return til_fail(-ENOTSUP,
	                "a job with `replicas` = 2 cannot have custom handlers, as their state has no backup; "
	                "use tables, or set `replicas` to 1");
}

int til_ps_call(struct til_ps *ps, int server, unsigned service, const struct til_ps_message *message,
                struct til_ps_message *reply, const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin(ps, &request);

	if (status)
		return status;
	if (ps->info->replicas > 1)
		status = refuse_with_replicas();
	else if (server < 0 || server >= til_ps_server_count(ps))
		status = til_fail(-EINVAL, "there is no server %d: the job has %d", server, til_ps_server_count(ps));
	else
		status = ps_prepare_call(request, ps_shard_at(ps->map.current, server, 0), service, message, reply);
	return ps_node_launch(request, status, how, handle);
}

void ps_node_take_call(void *context, struct ps_call *call)
{
	struct ps_loop *loop = context;
	struct til_ps *ps = loop->node;
	struct ps_service *service = &ps->services[call->service];

	if (!service->handler) {
		STAILQ_INSERT_TAIL(&service->early, call, queued);
	} else if (service->kind == TIL_PS_IN_LOOP) {
		ps_handling_loop = loop;
		service->handler(service->context, &call->incoming);
		ps_handling_loop = NULL;
	} else {
		til_counter_add(&service->waiting, 1);
		STAILQ_INSERT_TAIL(&ps->calls, call, queued);
		til_progress_wake(loop->progress, TIL_WAKE_WAITERS);
	}
}

static bool has_call_or_must_stop(void *context)
{
	const struct til_ps *ps = context;

	return !STAILQ_EMPTY(&ps->calls) || atomic_load_explicit(&ps->closing, memory_order_relaxed);
}

/* The handler thread polls the loop while it waits, so a call reaches it without a switch of threads. */
static void *run_handlers(void *context)
{
	struct til_ps *ps = context;
	struct til_wait wait = {has_call_or_must_stop, ps, .timeout_ns = TIL_NEVER};

	ps_calling_back = ps->member;
	til_progress_lock(ps->loops->progress);
	while (!til_progress_wait(ps->loops->progress, &wait) &&
	       !atomic_load_explicit(&ps->closing, memory_order_relaxed)) {
		struct ps_call *call = ps_call_queue_pop(&ps->calls);
		struct ps_service *service = &ps->services[call->service];

		til_counter_add(&service->waiting, (uint64_t)-1);
		til_progress_unlock(ps->loops->progress);
		service->handler(service->context, &call->incoming);
		til_progress_lock(ps->loops->progress);
	}
	til_progress_unlock(ps->loops->progress);
	return NULL;
}

static int install(struct til_ps *ps, struct ps_service *service, enum til_ps_handler_kind kind,
                   til_ps_handler_fn *handler, void *context)
{
	struct ps_call *call;

	if (service->handler)
		return til_fail(-EEXIST, "service %d already has a handler", (int)(service - ps->services));
	if (kind == TIL_PS_ON_THREAD && !ps->has_handler_thread) {
		int status = til_thread_start(&ps->handler_thread, "til-handler", run_handlers, ps);

		if (status)
			return status;
		ps->has_handler_thread = true;
	}
	service->handler = handler;
	service->context = context;
	service->kind = kind;
	while ((call = ps_call_queue_pop(&service->early)))
		ps_node_take_call(ps->loops, call);
	til_progress_wake(ps->loops->progress, TIL_WAKE_ALL);
	return 0;
}

int til_ps_handle(struct til_ps *ps, unsigned service, enum til_ps_handler_kind kind, til_ps_handler_fn *handler,
                  void *context)
{
	int status = ps_node_check(ps, TIL_PS_SERVER);

	if (status)
		return status;
	if (ps->info->replicas > 1)
		return refuse_with_replicas();
	if (service >= TIL_PS_MAX_SERVICES || !handler || (unsigned)kind > TIL_PS_ON_THREAD)
		return til_fail(-EINVAL, "til_ps_handle() needs a service below %d, a known kind and a handler",
		                TIL_PS_MAX_SERVICES);
	til_progress_lock(ps->loops->progress);
	status = install(ps, &ps->services[service], kind, handler, context);
	til_progress_unlock(ps->loops->progress);
	return status;
}

size_t til_ps_calls_waiting(struct til_ps *ps, unsigned service)
{
	return ps && service < TIL_PS_MAX_SERVICES ? til_counter_read(&ps->services[service].waiting) : 0;
}

void ps_node_stop_handlers(struct til_ps *ps)
{
	if (!ps->has_handler_thread)
		return;
	til_ps_wake(ps);
	pthread_join(ps->handler_thread, NULL);
}

void ps_node_drop_calls(struct til_ps *ps)
{
	struct ps_call *call;

	for (int service = 0; service < TIL_PS_MAX_SERVICES; service++)
		STAILQ_CONCAT(&ps->calls, &ps->services[service].early);
	while ((call = ps_call_queue_pop(&ps->calls)))
		ps_call_refuse(call, "the server has closed");
}

struct answer {
	const struct til_ps_message *reply;
	void (*sent)(void *context);
	void *context;
	const char *refusal;
};

static int give(struct til_ps_incoming *incoming, const struct answer *answer)
{
	struct ps_call *call = (struct ps_call *)incoming;
	struct ps_loop *loop = call ? atomic_load_explicit(&call->host, memory_order_relaxed) : NULL;
	bool takes_lock = loop != ps_handling_loop;
	int status = 0;

	if (!call)
		return til_fail(-EINVAL, "the call to answer is NULL");
	if (!loop || loop->node->forked) {
		if (answer->sent)
			answer->sent(answer->context);
		ps_call_release(call);
		return til_fail(-ENOTCONN, "the call cannot be answered: its server has closed");
	}
	if (takes_lock)
		til_progress_lock(loop->progress);
	if (answer->refusal)
		ps_call_refuse(call, answer->refusal);
	else
		status = ps_call_answer(call, answer->reply, answer->sent, answer->context);
	if (takes_lock) {
		ps_loop_hand_off(loop);
		til_progress_unlock(loop->progress);
	}
	return status;
}

int til_ps_reply(struct til_ps_incoming *call, const struct til_ps_message *reply, void (*sent)(void *context),
                 void *context)
{
	struct answer answer = {reply, sent, context};

	return give(call, &answer);
}

int til_ps_refuse(struct til_ps_incoming *call, const char *reason)
{
	struct answer answer = {.refusal = reason ? reason : "the handler refused the call"};

	return give(call, &answer);
}

void til_ps_incoming_retain(struct til_ps_incoming *call)
{
	atomic_fetch_add_explicit(&((struct ps_call *)call)->references, 1, memory_order_relaxed);
}

void til_ps_incoming_release(struct til_ps_incoming *call)
{
	ps_call_release((struct ps_call *)call);
}
