#include "worker/state.h"

#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static struct ps_worker_conn *conns_end(const struct ps_worker *worker)
{
	return worker->conns + (size_t)2 * worker->options.shard_count;
}

int ps_worker_create(const struct ps_worker_options *options, struct ps_worker **created)
{
	struct ps_worker *worker = calloc(1, sizeof(*worker));
	struct ps_shard_address *addresses = calloc(options->shard_count, sizeof(*addresses));
	struct ps_worker_conn *conns = calloc((size_t)2 * options->shard_count, sizeof(*conns));
	struct ps_redial *redials =
	        options->has_replicas ? calloc((size_t)2 * options->shard_count, sizeof(*redials)) : NULL;

	if (!worker || !addresses || !conns || (options->has_replicas && !redials)) {
		free(redials);
		free(worker);
		free(addresses);
		free(conns);
		return til_fail(-ENOMEM, "out of memory for a worker");
	}
	worker->options = *options;
	worker->options.timeout_ns = til_min(options->timeout_ns, PS_MAX_WAIT_NS);
	snprintf(worker->name, sizeof(worker->name), "%s %u", options->is_reader ? "reader" : "worker",
	         options->rank - (options->is_reader ? options->worker_capacity : 0));
	worker->shards = addresses;
	worker->conns = conns;
	worker->redials = redials;
	pthread_mutex_init(&worker->device_lock, NULL);
	worker->next_deadline_ns = TIL_NEVER;
	worker->steps.count = options->first_step;
	worker->steps.hold_at = TIL_NEVER;
	TAILQ_INIT(&worker->scheduled);
	TAILQ_INIT(&worker->running);
	TAILQ_INIT(&worker->ending);
	TAILQ_INIT(&worker->callbacks);
	TAILQ_INIT(&worker->callbacks_taken);
	TAILQ_INIT(&worker->callbacks_run);
	TAILQ_INIT(&worker->spare_requests);
	TAILQ_INIT(&worker->steps.held);
	for (struct ps_worker_conn *conn = conns; conn < conns_end(worker); conn++) {
		conn->worker = worker;
		conn->shard = &addresses[(conn - conns) / 2];
		conn->redial = redials ? &redials[conn - conns] : NULL;
		TAILQ_INIT(&conn->outgoing);
	}
	if (ps_groups_init(worker)) {
		ps_worker_destroy(worker);
		return -ENOMEM;
	}
	*created = worker;
	return 0;
}

void ps_worker_destroy(struct ps_worker *worker)
{
	/* A group's own requests may outlast the caller's. */
	ps_subrequests_free_all(worker);
	ps_groups_destroy(worker);
	for (struct ps_worker_conn *conn = worker->conns; conn < conns_end(worker); conn++) {
		if (conn->channel)
			conn->channel->ops->destroy(conn->channel);
		ps_outbox_free(&conn->outbox);
		ps_buffer_free(&conn->forgets);
		free(conn->closed_why);
	}
	for (uint32_t id = 0; id < worker->table_limit; id++)
		free(((struct til_ps_table **)worker->tables.data)[id]);
	ps_buffer_free(&worker->tables);
	ps_subrequests_destroy(worker);
	ps_requests_destroy(worker);
	tdestroy(worker->device_memory, free);
	pthread_mutex_destroy(&worker->device_lock);
	free(worker->spare_bundle);
	free(worker->redials);
	free(worker->conns);
	free(worker->shards);
	free(worker);
}

int ps_worker_connect(struct ps_worker *worker, bool urgent, uint64_t timeout_ns)
{
	int status = 0;

	/* The job may fail while a worker is still starting. It has then taken no address. */
	if (worker->failed)
		return til_fail(-ECONNABORTED, "%s", worker->failure);
	worker->connect_timeout_ns = timeout_ns;
	for (struct ps_worker_conn *conn = worker->conns + urgent; !status && conn < conns_end(worker); conn += 2) {
		conn->is_wanted = conn->is_awaited = true;
		worker->connecting++;
		if (conn->redial)
			ps_failover_dial(conn);
		else
			status = ps_worker_conn_dial(conn);
	}
	return status;
}

bool ps_worker_is_connected(const struct ps_worker *worker)
{
	return !worker->connecting;
}

void ps_worker_report_fatal(struct ps_worker *worker, const char *format, ...)
{
	char why[TIL_ERROR_MAX];
	va_list arguments;

	if (worker->broken || worker->failed)
		return;
	va_start(arguments, format);
	vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	worker->broken = true;
	worker->options.broken(worker->options.context, why);
}

void ps_worker_fail(struct ps_worker *worker, const char *why)
{
	if (worker->failed)
		return;
	worker->failed = true;
	worker->next_deadline_ns = 0;
	snprintf(worker->failure, sizeof(worker->failure), "%s", why);
	for (struct ps_worker_conn *conn = worker->conns; conn < conns_end(worker); conn++)
		if (conn->channel)
			conn->channel->ops->stop(conn->channel);
}

/* This is not done in ps_worker_fail(), whose caller may be handling an event of one of these subrequests. */
static void abort_requests(struct ps_worker *worker)
{
	struct til_ps_request *request;

	if (TAILQ_EMPTY(&worker->running) && LIST_EMPTY(&worker->groups.busy))
		return;
	TAILQ_FOREACH (request, &worker->running, link)
		ps_request_note_error(request, -ECONNABORTED, worker->failure);
	ps_subrequests_free_all(worker);
	ps_groups_abort(worker);
	while ((request = TAILQ_FIRST(&worker->running)))
		ps_request_withdraw(request);
	TAILQ_INIT(&worker->scheduled);
}

unsigned ps_worker_flush(struct ps_worker *worker)
{
	TAILQ_HEAD(, ps_worker_conn) due = TAILQ_HEAD_INITIALIZER(due);
	struct ps_worker_conn *conn;
	unsigned work = 0;

	if (TAILQ_EMPTY(&worker->scheduled) || worker->failed)
		return 0;
	TAILQ_CONCAT(&due, &worker->scheduled, link);
	while ((conn = TAILQ_FIRST(&due))) {
		TAILQ_REMOVE(&due, conn, link);
		conn->scheduled = false;
		work += ps_worker_conn_transmit(conn);
	}
	return work;
}

unsigned ps_worker_work(struct ps_worker *worker, uint64_t now_ns)
{
	unsigned work = 0;

	if (worker->failed)
		abort_requests(worker);
	else if (!LIST_EMPTY(&worker->groups.busy))
		work = ps_groups_work(worker, now_ns);
	work += ps_requests_work(worker, now_ns);
	return work + ps_worker_flush(worker);
}

uint64_t ps_worker_next_deadline(const struct ps_worker *worker)
{
	return worker->next_deadline_ns;
}

uint32_t ps_worker_running(const struct ps_worker *worker)
{
	return worker->running_count;
}

bool ps_worker_is_streaming(const struct ps_worker *worker)
{
	return worker->streaming_count;
}

const struct ps_worker_stats *ps_worker_stats(const struct ps_worker *worker)
{
	return &worker->stats;
}

int ps_worker_unreported_error(const struct ps_worker *worker)
{
	return worker->unreported_status
	               ? til_fail(worker->unreported_status, "a request that nobody waited for failed: %s",
	                          worker->unreported_text)
	               : 0;
}

void *ps_request_host(const struct til_ps_request *request)
{
	return request->worker->options.context;
}
