/* Parsing what a shard sends, and putting answers in place. Nothing from the wire is trusted. */
#include "worker/state.h"

#include <stdio.h>
#include <string.h>

__attribute__((cold)) static void protocol_error(struct ps_worker_conn *conn, const char *fault)
{
	conn->channel->ops->stop(conn->channel);
	conn->connected = false;
	ps_worker_report_fatal(conn->worker, "%s sent %s %s", conn->shard->name, conn->worker->name, fault);
}

/* Only the part of the text that is in the first packet is kept. */
__attribute__((cold)) static void receive_error_text(struct ps_subrequest *sub, const struct ps_header *header,
                                                     const uint8_t *data, size_t bytes)
{
	char error_text[TIL_ERROR_MAX];

	snprintf(error_text, sizeof(error_text), "%.*s", (int)til_min(bytes, sizeof(error_text) - 1),
	         (const char *)data);
	/* Only a dropped table is missing from a shard, which no longer knows its name. */
	if (header->status == ENOENT && sub->request->table)
		snprintf(error_text, sizeof(error_text),
		         "table \"%s\" has been dropped; open it again to make a new one",
		         sub->request->table->spec.name);
	if (header->op == PS_OP_WAITING)
		ps_request_note_waiting(sub->request, error_text);
	else if (header->status == ECONNABORTED)
		ps_worker_report_fatal(sub->conn->worker, "%s", error_text);
	else
		ps_request_note_error(sub->request, -header->status, error_text);
}

/* The only message that belongs to no subrequest. Returns the size of its header, or 0 if this is no such message. */
__attribute__((cold)) static size_t receive_pause(struct ps_worker_conn *conn, const uint8_t *data)
{
	struct ps_header header;

	memcpy(&header, data, sizeof(header));
	if (header.magic != PS_MAGIC || header.op != PS_OP_PAUSE || !conn->redial)
		return 0;
	ps_worker_conn_pause(conn, header.count);
	return sizeof(header);
}

/* Returns whether the reply is well formed. An error may replace a reply that has begun. */
static inline bool begin_reply(struct ps_subrequest *sub, const struct ps_header *header,
                               const struct ps_parts_extension *parts)
{
	struct til_ps_request *request = sub->request;
	bool was_replying = sub->rx.replying;

	sub->rx.replying = true;
	sub->rx.status = header->status;
	sub->rx.reply_bytes = header->bytes;
	sub->rx.received = header->flags & PS_FLAG_WINDOW ? header->bytes : 0;
	if (header->flags & PS_FLAG_ROUND && request)
		ps_observer_note_round(request, header->round);
	if (header->status || !request)
		return true;
	if (was_replying || sub->rx.windowed != !!(header->flags & PS_FLAG_WINDOW))
		return false;
	if (!request->kind->begin_reply)
		return header->bytes == sub->rx.result_bytes;
	sub->rx.status = (uint8_t)-request->kind->begin_reply(sub, header, parts);
	if (sub->rx.status)
		ps_request_note_error(request, -sub->rx.status, til_last_error());
	return true;
}

/* Returns the size of the header, or 0 if it is malformed. Sets conn->arriving if a body follows. */
static inline size_t begin_message(struct ps_worker_conn *conn, const uint8_t *data, size_t bytes)
{
	struct ps_parts_extension parts, *found_parts = NULL;
	size_t header_bytes = sizeof(struct ps_header);
	struct ps_header header;
	struct ps_subrequest *sub;

	if (bytes < sizeof(header))
		return 0;
	memcpy(&header, data, sizeof(header));
	sub = ps_subrequest_find(conn, header.request);
	if (header.magic != PS_MAGIC || !sub || sub->rx.answered)
		return receive_pause(conn, data);
	if (header.flags & PS_FLAG_PARTS) {
		header_bytes += sizeof(parts);
		if (bytes < header_bytes)
			return 0;
		found_parts = memcpy(&parts, data + sizeof(header), sizeof(parts));
	}
	if ((header.status || header.op == PS_OP_WAITING) && header.op != PS_OP_MORE && sub->request)
		receive_error_text(sub, &header, data + header_bytes, til_min(bytes - header_bytes, header.bytes));
	/* Neither ends the subrequest. After ECONNABORTED the job fails, which ends every request with one cause. */
	if (header.op == PS_OP_WAITING || header.status == ECONNABORTED)
		return header_bytes + til_min(bytes - header_bytes, header.bytes);
	if (header.op == PS_OP_REPLY ? !begin_reply(sub, &header, found_parts)
	                             : header.op != PS_OP_MORE || !sub->rx.replying || header.count != sub->rx.received)
		return 0;
	conn->arriving = sub;
	return header_bytes;
}

/* Returns how many of @bytes belong to the arriving reply. */
static inline size_t receive_body(struct ps_worker_conn *conn, const uint8_t *data, size_t bytes, bool last_packet)
{
	struct ps_subrequest *sub = conn->arriving;

	bytes = til_min(bytes, sub->rx.reply_bytes - sub->rx.received);
	if (bytes && sub->request && !sub->rx.status) {
		if (sub->request->kind->deliver)
			sub->request->kind->deliver(sub, data, bytes);
		else
			memcpy((uint8_t *)sub->result + sub->rx.received, data, bytes);
	}
	sub->rx.received += bytes;
	sub->rx.answered = sub->rx.received == sub->rx.reply_bytes;
	if (sub->rx.answered || last_packet)
		conn->arriving = NULL;
	if (sub->rx.answered) {
		ps_subrequest_close_window(sub, !sub->rx.status);
		ps_subrequest_try_finish(sub);
	}
	return bytes;
}

void ps_worker_conn_receive(void *context, const struct til_payload *payload)
{
	struct ps_worker_conn *conn = context;
	const uint8_t *data = payload->data, *end = data + payload->length;
	bool last_packet = payload->flags & TIL_PAYLOAD_LAST;

	if (!(payload->flags & TIL_PAYLOAD_FIRST)) {
		if (conn->arriving && receive_body(conn, data, payload->length, last_packet) != payload->length)
			protocol_error(conn, "an answer that is longer than its header says");
		return;
	}
	do {
		size_t header_bytes = begin_message(conn, data, (size_t)(end - data));

		if (!header_bytes) {
			protocol_error(conn, "a malformed answer");
			return;
		}
		data += header_bytes;
		if (conn->arriving)
			data += receive_body(conn, data, (size_t)(end - data), last_packet);
	} while (data != end);
}
