/*
 * Either end of librdmacm's rping. In each round the client offers a buffer, which the server READs, and then another,
 * into which the server WRITEs the same text. Each offer is one SEND, and so is each "done".
 */
#include "perf.h"

#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
	QUEUE_DEPTH = 16
};

struct offer {
	uint64_t address;
	uint32_t rkey;
	uint32_t length;
};

/* Static, as a failed connection may still be using them when its function has returned. */
static struct offer outgoing, incoming;

static int expect_offer(struct endpoint *endpoint)
{
	return endpoint_post_recv(endpoint, &incoming, sizeof(incoming));
}

static int send_offer(struct endpoint *endpoint)
{
	return endpoint_post_send(endpoint, (struct til_send_wr){.opcode = TIL_WR_SEND}, &outgoing, sizeof(outgoing));
}

static int await_offer(struct endpoint *endpoint, uint64_t number)
{
	int error = endpoint_await(endpoint, 0, number);

	if (!error && endpoint->connection.received_length != sizeof(incoming))
		return til_fail(-EPROTO, "the peer sent %u bytes where rping sends %zu",
		                endpoint->connection.received_length, sizeof(incoming));
	return error ? error : expect_offer(endpoint);
}

static void print_text(const char *label, const uint8_t *text, size_t size)
{
	fputs(label, stdout);
	for (size_t i = 0; i < size && text[i]; i++)
		putchar(isprint(text[i]) ? text[i] : '?');
	putchar('\n');
}

static void write_text(uint8_t *text, uint32_t size, uint64_t round)
{
	size_t at = (size_t)snprintf((char *)text, size, "rdma-ping-%llu: ", (unsigned long long)round);

	for (uint64_t letter = round; at < size; at++, letter++)
		text[at] = (uint8_t)('A' + letter % ('z' - 'A' + 1));
	text[size - 1] = '\0';
}

static int offer_buffer(struct endpoint *endpoint, const uint8_t *buffer, uint32_t size)
{
	struct connection *connection = &endpoint->connection;
	uint64_t answer = connection->receives_done + 1;

	outgoing = (struct offer){htobe64((uintptr_t)buffer), htobe32(connection->mr->rkey), htobe32(size)};

	int error = send_offer(endpoint);

	return error ? error : await_offer(endpoint, answer);
}

static int ping(struct endpoint *endpoint, uint32_t size, uint64_t round)
{
	struct connection *connection = &endpoint->connection;

	write_text(connection->out, size, round);

	int error = offer_buffer(endpoint, connection->out, size);

	if (!error)
		error = offer_buffer(endpoint, connection->in, size);
	if (!error && memcmp(connection->in, connection->out, size) != 0)
		return til_fail(-EIO, "round %llu came back with other data", (unsigned long long)round);
	return error;
}

int rping_run_client(struct endpoint *endpoint, const struct perf_arguments *arguments)
{
	const struct perf_test *test = &arguments->test;
	struct til_cm_options options = {.size = sizeof(options), .path_mtu = arguments->path_mtu};
	int error = endpoint_prepare(endpoint, test->size, QUEUE_DEPTH);
	uint64_t rounds = 0;

	if (error || (error = expect_offer(endpoint)) ||
	    (error = endpoint_connect(endpoint, arguments->peer, arguments->service, &options)))
		return error;
	for (; (!test->count || rounds < test->count) && !(error = ping(endpoint, test->size, rounds)); rounds++)
		if (arguments->verbose)
			print_text("ping data: ", endpoint->connection.in, test->size);
	printf("%llu rounds\n", (unsigned long long)rounds);
	return error == -EINTR && !test->count ? 0 : error;
}

/* Wait for offer @number, READ all of it or WRITE @length bytes to it, and say so. */
static int take_offer(struct endpoint *endpoint, uint64_t number, enum til_wr_opcode opcode, uint32_t *length)
{
	struct connection *connection = &endpoint->connection;
	int error = await_offer(endpoint, number);

	if (error)
		return error;
	if (opcode == TIL_WR_RDMA_READ)
		*length = be32toh(incoming.length);
	if (*length > RPING_MAX_SIZE)
		return til_fail(-EPROTO, "the peer offered %u bytes, more than rping ever does", *length);

	struct til_send_wr wr = {.opcode = opcode,
	                         .flags = TIL_SEND_SIGNALED,
	                         .remote_address = be64toh(incoming.address),
	                         .rkey = be32toh(incoming.rkey)};

	if ((error = endpoint_post_send(endpoint, wr, connection->in, *length)) ||
	    (error = endpoint_await(endpoint, number, 0)))
		return error;
	return send_offer(endpoint);
}

int rping_run_server(struct endpoint *endpoint, const struct perf_arguments *arguments)
{
	struct til_cm_options options = {.size = sizeof(options), .path_mtu = arguments->path_mtu};
	struct connection *connection = &endpoint->connection;
	uint64_t rounds = 0;
	uint32_t length = 0;
	int error;

	if ((error = endpoint_listen(endpoint, arguments->service)) || (error = endpoint_await_request(endpoint)) ||
	    (error = endpoint_prepare(endpoint, RPING_MAX_SIZE, QUEUE_DEPTH)) || (error = expect_offer(endpoint)) ||
	    (error = til_cm_accept(connection->id, connection->qp, &options)))
		return error;
	for (; !(error = take_offer(endpoint, 2 * rounds + 1, TIL_WR_RDMA_READ, &length)) &&
	       !(error = take_offer(endpoint, 2 * rounds + 2, TIL_WR_RDMA_WRITE, &length));
	     rounds++)
		if (arguments->verbose)
			print_text("server ping data: ", connection->in, length);
	printf("%llu rounds\n", (unsigned long long)rounds);
	if (connection->orderly && rounds < arguments->test.count)
		return til_fail(-ECONNRESET, "the client left after %llu of %u rounds", (unsigned long long)rounds,
		                arguments->test.count);
	return connection->orderly ? 0 : error;
}
