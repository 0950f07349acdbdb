#include "endpoint.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/stack.h>

#define SIGNAL_CHECK_NS UINT64_C(100000000)
#define CONNECT_LIMIT_NS UINT64_C(10000000000)

enum {
	COMPLETION_BURST = 32
};

static volatile sig_atomic_t interrupted;

static void on_signal(int number)
{
	(void)number;
	interrupted = 1;
}

int endpoint_open(struct endpoint *endpoint, const struct til_settings *settings)
{
	struct til_engine_options options = {.size = sizeof(options), .settings = settings, .name = "perf"};
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND};

	*endpoint = (struct endpoint){.timeout_ns = (uint64_t)til_settings_number(settings, "timeout")};
	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);

	int error = til_engine_open(&options, &endpoint->engine);

	if (error)
		return error;
	endpoint->lcore = til_engine_lcore(endpoint->engine, 0);
	error = til_lcore_pin(endpoint->lcore);
	return error ? error : til_pd_create(til_lcore_stack(endpoint->lcore), &endpoint->pd);
}

void endpoint_close(struct endpoint *endpoint, bool failure)
{
	if (!endpoint->engine)
		return;
	if (failure && endpoint->connection.qp)
		til_qp_abort(endpoint->connection.qp, til_last_error());
	til_cm_destroy(endpoint->next.id);
	til_cm_destroy(endpoint->listener);
	endpoint_disconnect(endpoint);
	til_engine_close(endpoint->engine);
}

/*
 * One pass of the loop. It transmits before it receives, so that ACKs for what arrives wait for the next pass and leave
 * together with the caller's reply.
 */
static unsigned drive(struct endpoint *endpoint)
{
	unsigned sent = til_lcore_transmit(endpoint->lcore), received = til_lcore_receive(endpoint->lcore);
	uint64_t now_ns = til_lcore_now(endpoint->lcore);
	bool more_to_send = til_stack_links_ready(til_lcore_stack(endpoint->lcore)) != 0;

	if (received)
		endpoint->last_received_ns = now_ns;
	til_lcore_idle(endpoint->lcore, &endpoint->idle, sent + received + more_to_send, now_ns + SIGNAL_CHECK_NS);
	return received;
}

static int check_signal(void)
{
	return interrupted ? til_fail(-EINTR, "interrupted") : 0;
}

static void on_event(void *context, const struct til_cm_event *event)
{
	struct connection *connection = context;

	if (event->private_length)
		memcpy(connection->private_data, event->private_data, event->private_length);
	connection->peer = event->peer;
	connection->established |= event->type == TIL_CM_ESTABLISHED;
	if (!event->diagnosis)
		return;
	connection->ended = true;
	connection->orderly = event->orderly;
	snprintf(connection->diagnosis, sizeof(connection->diagnosis), "%s", event->diagnosis);
}

static void on_request(void *context, const struct til_cm_event *event)
{
	struct endpoint *endpoint = context;

	if (endpoint->next.id) {
		til_cm_destroy(event->id);
		return;
	}
	endpoint->next = (struct connection){.id = event->id};
	til_cm_set_handler(event->id, on_event, &endpoint->next);
	on_event(&endpoint->next, event);
}

int endpoint_listen(struct endpoint *endpoint, uint16_t service)
{
	char address[TIL_ADDRESS_TEXT_MAX];
	int error = til_cm_listen(til_lcore_stack(endpoint->lcore), service, on_request, endpoint, &endpoint->listener);

	if (error)
		return error;
	printf("listening on %s, service %u\n", til_address_format(til_engine_address(endpoint->engine), address),
	       service);
	fflush(stdout);
	return 0;
}

int endpoint_await_request(struct endpoint *endpoint)
{
	while (!endpoint->next.id || endpoint->next.ended) {
		til_cm_destroy(endpoint->next.id);
		endpoint->next = (struct connection){0};
		if (check_signal())
			return -EINTR;
		drive(endpoint);
	}
	endpoint->connection = endpoint->next;
	endpoint->next = (struct connection){0};
	til_cm_set_handler(endpoint->connection.id, on_event, &endpoint->connection);
	return 0;
}

int endpoint_prepare(struct endpoint *endpoint, size_t size, uint32_t depth)
{
	const unsigned access =
	        TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC;
	struct connection *connection = &endpoint->connection;

	connection->size = (size + 63) / 64 * 64;
	connection->in = calloc(2, connection->size);
	if (!connection->in)
		return til_fail(-ENOMEM, "out of memory for two buffers of %zu bytes; use a smaller --size", size);
	connection->out = connection->in + connection->size;

	int error = til_mr_register(endpoint->pd, connection->in, 2 * connection->size, access, &connection->mr);

	if (!error)
		error = til_cq_create(til_lcore_stack(endpoint->lcore), 4 * depth, &connection->cq);

	struct til_qp_options options = {
	        .size = sizeof(options),
	        .send_cq = connection->cq,
	        .recv_cq = connection->cq,
	        .send_depth = depth,
	        .recv_depth = depth,
	};

	return error ? error : til_qp_create(endpoint->pd, &options, &connection->qp);
}

int endpoint_connect(struct endpoint *endpoint, const char *peer, uint16_t service,
                     const struct til_cm_options *options)
{
	struct connection *connection = &endpoint->connection;
	struct til_cm_options with_timeout = *options;
	int error = til_engine_reach(endpoint->engine, peer, endpoint->timeout_ns, &connection->peer);

	if (error)
		return error;
	with_timeout.timeout_ns = endpoint->timeout_ns < CONNECT_LIMIT_NS ? endpoint->timeout_ns : 0;
	til_lcore_receive(endpoint->lcore);
	endpoint->last_received_ns = til_lcore_now(endpoint->lcore);
	error = til_cm_connect(connection->qp, &connection->peer, service, &with_timeout, on_event, connection,
	                       &connection->id);
	while (!error && !connection->established && !connection->ended && !(error = check_signal()))
		drive(endpoint);
	if (!error && !connection->established)
		error = til_fail(-ECONNREFUSED, "%s", connection->diagnosis);
	return error;
}

void endpoint_disconnect(struct endpoint *endpoint)
{
	struct connection *connection = &endpoint->connection;

	if (connection->established && til_cm_disconnect(connection->id) == 0)
		while (!connection->ended)
			drive(endpoint);
	til_cm_destroy(connection->id);
	if (endpoint->lcore)
		til_lcore_transmit(endpoint->lcore);
	if (connection->qp)
		til_qp_destroy(connection->qp);
	if (connection->cq)
		til_cq_destroy(connection->cq);
	if (connection->mr)
		til_mr_deregister(connection->mr);
	free(connection->in);
	*connection = (struct connection){0};
}

static int reap(struct connection *connection)
{
	struct til_wc wcs[COMPLETION_BURST];
	int count = til_cq_poll(connection->cq, wcs, COMPLETION_BURST);

	for (int i = 0; i < count; i++) {
		if (wcs[i].status != TIL_WC_SUCCESS)
			continue; /* The connection manager reports the failure. */
		if (wcs[i].opcode >= TIL_WC_RECV) {
			connection->receives_done++;
			connection->received_length = wcs[i].byte_len;
		} else {
			connection->sends_done++;
		}
	}
	return count;
}

int endpoint_poll(struct endpoint *endpoint)
{
	struct connection *connection = &endpoint->connection;
	char peer[TIL_ADDRESS_TEXT_MAX];
	int reaped = reap(connection);

	if (reaped)
		return reaped < 0 ? reaped : 0;
	if (connection->ended)
		return til_fail(-ECONNRESET, "%s", connection->diagnosis);
	if (drive(endpoint))
		reap(connection);
	else if (til_lcore_now(endpoint->lcore) - endpoint->last_received_ns > endpoint->timeout_ns)
		return til_fail(-ETIMEDOUT, "nothing has come from %s for %.1f s; if it is only slow, raise --timeout",
		                til_address_format(&connection->peer, peer), (double)endpoint->timeout_ns / 1e9);
	return check_signal();
}

int endpoint_await(struct endpoint *endpoint, uint64_t sends_done, uint64_t receives_done)
{
	const struct connection *connection = &endpoint->connection;
	int error = 0;

	while (!error && (connection->sends_done < sends_done || connection->receives_done < receives_done))
		error = endpoint_poll(endpoint);
	return error;
}

int endpoint_post_send(struct endpoint *endpoint, struct til_send_wr wr, void *buffer, uint32_t length)
{
	const struct til_sge sge = {buffer, length, TIL_LKEY_ANY};
	int status;

	wr.sges = &sge;
	wr.sge_count = 1;
	while ((status = til_qp_post_send(endpoint->connection.qp, &wr, 1)) == -EAGAIN)
		if ((status = endpoint_poll(endpoint)))
			break;
	return status < 0 ? status : 0;
}

int endpoint_post_recv(struct endpoint *endpoint, void *buffer, uint32_t length)
{
	const struct til_sge sge = {buffer, length, TIL_LKEY_ANY};
	int status = til_qp_post_recv(endpoint->connection.qp, &(struct til_recv_wr){.sges = &sge, .sge_count = 1}, 1);

	return status < 0 ? status : 0;
}
