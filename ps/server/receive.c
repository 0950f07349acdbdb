/* Parsing a worker's messages and passing each request to its operation. Nothing from the wire is trusted. */
#include "server/table.h"

__attribute__((cold)) static void refuse_stream(struct ps_connection *connection, const char *fault)
{
	til_log(TIL_LOG_WARNING, "closing a connection of worker %u, which sent %s", connection->rank, fault);
	ps_connection_close(connection);
}

void ps_connection_assemble(struct ps_exchange *exchange, const uint8_t *data, size_t bytes, size_t record_bytes,
                            void (*each)(struct ps_exchange *exchange, uint64_t offset, const uint8_t *data,
                                         size_t bytes))
{
	struct ps_connection *connection = exchange->connection;
	uint64_t offset;

	if (!exchange->body.received)
		connection->carried = 0;
	offset = exchange->body.received - connection->carried;
	while (bytes && exchange->body.take) {
		size_t record = til_min(record_bytes, exchange->head.bytes - offset);
		size_t taken = til_min(bytes, record - connection->carried);

		if (taken == record) {
			each(exchange, offset, data, record);
		} else if (ps_buffer_reserve(&connection->carry, record_bytes)) {
			ps_table_fail_change(exchange, til_fail(-ENOMEM, "the server is %s", til_last_error()));
		} else {
			memcpy((uint8_t *)connection->carry.data + connection->carried, data, taken);
			connection->carried += taken;
			if (connection->carried < record)
				return;
			connection->carried = 0;
			each(exchange, offset, connection->carry.data, record);
		}
		offset += record;
		data += taken;
		bytes -= taken;
	}
}

/* Pieces hold whole elements, as every head and MTU is a multiple of the widest. Calls are bytes, and exempt. */
static bool splits_an_element(const struct ps_exchange *exchange, size_t bytes)
{
	return bytes % sizeof(uint64_t) && exchange->body.received + bytes != exchange->head.bytes &&
	       !(exchange->head.flags & PS_FLAG_PARTS);
}

static inline void take_body(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	struct ps_exchange *exchange = connection->arriving;

	if (bytes > exchange->head.bytes - exchange->body.received || splits_an_element(exchange, bytes)) {
		refuse_stream(connection, "a body that does not fit its head");
		return;
	}
	if (exchange->body.take && bytes)
		exchange->body.take(exchange, data, bytes);
	exchange->body.received += bytes;
	if (exchange->body.received != exchange->head.bytes)
		return;
	connection->arriving = NULL;
	if (exchange->body.taken)
		exchange->body.taken(exchange);
	else if (exchange->reply.complete)
		ps_exchange_finish(exchange);
}

static bool has_parts(uint8_t op)
{
	return op == PS_OP_CALL || op == PS_OP_PUT || op == PS_OP_TAKE;
}

/* Returns the size of the head and its extensions, or 0 if they are malformed. */
static inline size_t measure_head(const struct ps_head *head)
{
	bool windowed = head->flags & PS_FLAG_WINDOW, in_parts = head->flags & PS_FLAG_PARTS;

	if (head->magic != PS_MAGIC || in_parts != has_parts(head->op))
		return 0;
	if (windowed && head->op != PS_OP_DENSE && head->op != PS_OP_COLLECTIVE)
		return 0;
	return sizeof(*head) + (windowed ? sizeof(struct ps_window_extension) : 0) +
	       (head->op == PS_OP_COLLECTIVE ? sizeof(struct ps_collective_extension) : 0) +
	       (in_parts ? sizeof(struct ps_parts_extension) : 0);
}

static void begin_other(struct ps_exchange *exchange, const uint8_t *extension)
{
	struct ps_collective_extension collective;
	struct ps_parts_extension parts;

	if (exchange->head.op == PS_OP_ROWS) {
		ps_rows_begin(exchange);
	} else if (exchange->head.op == PS_OP_RATE) {
		ps_rate_begin(exchange);
	} else if (exchange->head.op == PS_OP_COLLECTIVE) {
		memcpy(&collective, extension, sizeof(collective));
		ps_collective_begin(exchange, &collective);
	} else if (has_parts(exchange->head.op)) {
		memcpy(&parts, extension, sizeof(parts));
		ps_call_begin(exchange, &parts);
	} else {
		ps_exchange_fail(exchange, -EPROTO, "the server knows no operation %u", exchange->head.op);
	}
}

/* Returns how many bytes the head took, or 0 if the connection is closed for it. */
static inline size_t begin_request(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	const uint8_t *extension = data + sizeof(struct ps_head);
	struct ps_exchange *exchange;
	struct ps_head head;
	size_t head_bytes = 0;

	if (bytes >= sizeof(head)) {
		memcpy(&head, data, sizeof(head));
		head_bytes = measure_head(&head);
	}
	if (!head_bytes || head_bytes > bytes || connection->arriving) {
		refuse_stream(connection, connection->arriving ? "a request inside another" : "a malformed head");
		return 0;
	}
	exchange = ps_exchange_create(connection);
	if (!exchange) {
		refuse_stream(connection, "a request for which there is no memory");
		return 0;
	}
	exchange->head = head;
	connection->arriving = exchange;
	if (head.flags & PS_FLAG_WINDOW) {
		memcpy(&exchange->window, extension, sizeof(exchange->window));
		extension += sizeof(exchange->window);
	}
	if (head.op == PS_OP_DENSE)
		ps_dense_begin(exchange);
	else
		begin_other(exchange, extension);
	return head_bytes;
}

/* Returns how many of @bytes the message took. */
static inline size_t take_message(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	size_t head_bytes = begin_request(connection, data, bytes), body_bytes;
	const struct ps_head *head;

	if (!head_bytes)
		return bytes;
	head = &connection->arriving->head;
	body_bytes = head->flags & PS_FLAG_STREAMED ? 0 : til_min(bytes - head_bytes, head->bytes);
	/* The answers to a bundle go back as one. */
	if (head_bytes + body_bytes < bytes && !connection->outbox.corked)
		ps_outbox_cork(&connection->outbox);
	take_body(connection, data + head_bytes, body_bytes);
	return head_bytes + body_bytes;
}

void ps_connection_on_send(void *context, const struct til_payload *payload)
{
	struct ps_connection *connection = context;
	const uint8_t *data = payload->data, *end = data + payload->length;

	if (payload->flags & TIL_PAYLOAD_FIRST) {
		do
			data += take_message(connection, data, (size_t)(end - data));
		while (data != end && !connection->closed);
		if (!connection->closed && ps_outbox_uncork(&connection->outbox))
			ps_connection_schedule(connection);
	} else if (connection->arriving) {
		take_body(connection, data, payload->length);
	} else {
		refuse_stream(connection, "a body that is longer than its head says");
	}
	if (payload->flags & TIL_PAYLOAD_LAST && connection->arriving &&
	    !(connection->arriving->head.flags & PS_FLAG_STREAMED))
		refuse_stream(connection, "a body that is shorter than its head says");
}

void ps_connection_on_write(void *context, const struct til_payload *payload)
{
	struct ps_connection *connection = context;

	if (connection->arriving && payload->address == connection->arriving->body.received)
		take_body(connection, payload->data, payload->length);
	else
		refuse_stream(connection, "a WRITE that continues no request");
}
