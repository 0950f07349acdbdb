/* Parsing a worker's messages and passing each request to its operation. Nothing from the wire is trusted. */
#include "server/replica/replica.h"

__attribute__((cold)) static void protocol_error(struct ps_connection *connection, const char *fault)
{
	if (connection->is_reader)
		til_log(TIL_LOG_WARNING, "closing a connection of a reader, which sent %s", fault);
	else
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
	while (bytes && exchange->body.on_data) {
		size_t record = til_min(record_bytes, exchange->header.bytes - offset);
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

/*
 * Every header size and MTU is a multiple of 8 bytes, so a valid piece ends between elements. Calls carry plain bytes.
 */
static bool splits_an_element(const struct ps_exchange *exchange, size_t bytes)
{
	return bytes % sizeof(uint64_t) && exchange->body.received + bytes != exchange->header.bytes &&
	       !(exchange->header.flags & PS_FLAG_PARTS);
}

static inline void receive_body(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	struct ps_exchange *exchange = connection->arriving;

	if (bytes > exchange->header.bytes - exchange->body.received || splits_an_element(exchange, bytes)) {
		protocol_error(connection, "a body that does not fit its header");
		return;
	}
	if (exchange->body.progress)
		ps_resume_receive(exchange, data, bytes);
	else if (exchange->body.on_data && bytes)
		exchange->body.on_data(exchange, data, bytes);
	exchange->body.received += bytes;
	if (exchange->body.received != exchange->header.bytes)
		return;
	connection->arriving = NULL;
	if (exchange->body.on_end)
		exchange->body.on_end(exchange);
	else if (exchange->reply.complete)
		ps_exchange_finish(exchange);
}

static bool has_parts(uint8_t op)
{
	return op == PS_OP_CALL || op == PS_OP_PUT || op == PS_OP_TAKE;
}

/* Returns the size of the header and its extensions, or 0 if they are malformed. */
static inline size_t measure_header(const struct ps_connection *connection, const struct ps_header *header)
{
	bool windowed = header->flags & PS_FLAG_WINDOW, in_parts = header->flags & PS_FLAG_PARTS;

	if (header->magic != PS_MAGIC || in_parts != has_parts(header->op))
		return 0;
	if (windowed && header->op != PS_OP_DENSE && header->op != PS_OP_COLLECTIVE)
		return 0;
	return sizeof(*header) + (windowed ? sizeof(struct ps_window_extension) : 0) +
	       (header->op == PS_OP_COLLECTIVE ? sizeof(struct ps_collective_extension) : 0) +
	       (in_parts ? sizeof(struct ps_parts_extension) : 0) + connection->serial_bytes;
}

static void begin_other(struct ps_exchange *exchange, const uint8_t *extension)
{
	struct ps_collective_extension collective;
	struct ps_parts_extension parts;

	if (exchange->header.op == PS_OP_ROWS || exchange->header.op == PS_OP_READ) {
		ps_rows_begin(exchange);
	} else if (exchange->header.op >= PS_OP_DELETE && exchange->header.op <= PS_OP_LIST) {
		ps_row_set_begin(exchange);
	} else if (exchange->header.op == PS_OP_IMPORT) {
		ps_import_begin(exchange);
	} else if (exchange->header.op == PS_OP_RATE) {
		ps_rate_begin(exchange);
	} else if (exchange->header.op == PS_OP_COLLECTIVE) {
		memcpy(&collective, extension, sizeof(collective));
		ps_collective_begin(exchange, &collective);
	} else if (has_parts(exchange->header.op)) {
		memcpy(&parts, extension, sizeof(parts));
		ps_call_begin(exchange, &parts);
	} else {
		ps_exchange_fail(exchange, -EPROTO, "the server knows no operation %u", exchange->header.op);
	}
}

/* Returns the size of the header and its extensions. If they are malformed, closes the connection and returns 0. */
static inline size_t begin_request(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	const uint8_t *extension = data + sizeof(struct ps_header);
	struct ps_exchange *exchange;
	struct ps_header header;
	size_t header_bytes = 0;

	if (bytes >= sizeof(header)) {
		memcpy(&header, data, sizeof(header));
		header_bytes = measure_header(connection, &header);
	}
	if (!header_bytes || header_bytes > bytes || connection->arriving) {
		protocol_error(connection, connection->arriving ? "a request inside another" : "a malformed header");
		return 0;
	}
	exchange = ps_exchange_create(connection);
	if (!exchange) {
		protocol_error(connection, "a request for which there is no memory");
		return 0;
	}
	exchange->header = header;
	connection->arriving = exchange;
	if (header.flags & PS_FLAG_WINDOW) {
		memcpy(&exchange->window, extension, sizeof(exchange->window));
		extension += sizeof(exchange->window);
	}
	if (connection->serial_bytes && !ps_resume_begin(exchange, data + header_bytes - sizeof(uint64_t), extension))
		return header_bytes;
	if (connection->is_reader)
		ps_reader_begin(exchange);
	else if (header.op == PS_OP_DENSE)
		ps_dense_begin(exchange);
	else
		begin_other(exchange, extension);
	return header_bytes;
}

/* Returns how many of @bytes the message took. */
static inline size_t receive_message(struct ps_connection *connection, const uint8_t *data, size_t bytes)
{
	size_t header_bytes = begin_request(connection, data, bytes), body_bytes;
	const struct ps_header *header;

	if (!header_bytes)
		return bytes;
	header = &connection->arriving->header;
	body_bytes = header->flags & PS_FLAG_STREAMED ? 0 : til_min(bytes - header_bytes, header->bytes);
	/* More requests follow in this packet, so bundle their replies into one packet too. */
	if (header_bytes + body_bytes < bytes && !connection->outbox.corked)
		ps_outbox_cork(&connection->outbox);
	receive_body(connection, data + header_bytes, body_bytes);
	return header_bytes + body_bytes;
}

void ps_connection_on_send(void *context, const struct til_payload *payload)
{
	struct ps_connection *connection = context;
	const uint8_t *data = payload->data, *end = data + payload->length;

	if (payload->flags & TIL_PAYLOAD_FIRST) {
		do
			data += receive_message(connection, data, (size_t)(end - data));
		while (data != end && !connection->closed);
		if (!connection->closed && ps_outbox_uncork(&connection->outbox))
			ps_connection_schedule(connection);
	} else if (connection->arriving) {
		receive_body(connection, data, payload->length);
	} else {
		protocol_error(connection, "a body that is longer than its header says");
	}
	if (payload->flags & TIL_PAYLOAD_LAST && connection->arriving &&
	    !(connection->arriving->header.flags & PS_FLAG_STREAMED))
		protocol_error(connection, "a body that is shorter than its header says");
}

void ps_connection_on_write(void *context, const struct til_payload *payload)
{
	struct ps_connection *connection = context;

	if (connection->arriving && payload->address == connection->arriving->body.received)
		receive_body(connection, payload->data, payload->length);
	else
		protocol_error(connection, "a WRITE that continues no request");
}
