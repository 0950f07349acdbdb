/* Parsing what a shard sends, and putting answers in place. Nothing from the wire is trusted. */
#include "worker/state.h"

#include <stdio.h>
#include <string.h>

__attribute__((cold)) static void refuse_stream(struct ps_route *route, const char *fault)
{
	route->channel->ops->stop(route->channel);
	route->connected = false;
	ps_worker_break(route->worker, "%s sent worker %u %s", route->shard->name, route->worker->options.rank, fault);
}

/* A sentence longer than a packet is cut short. */
__attribute__((cold)) static void take_sentence(struct ps_leg *leg, const struct ps_head *head, const uint8_t *data,
                                                size_t bytes)
{
	char sentence[TIL_ERROR_MAX];

	snprintf(sentence, sizeof(sentence), "%.*s", (int)til_min(bytes, sizeof(sentence) - 1), (const char *)data);
	if (head->op == PS_OP_WAITING)
		ps_request_note_waiting(leg->request, sentence);
	else if (head->status == ECONNABORTED)
		ps_worker_break(leg->route->worker, "%s", sentence);
	else
		ps_request_note_error(leg->request, -head->status, sentence);
}

/* Returns whether the reply is well formed. An error may replace a reply that has begun. */
static inline bool begin_reply(struct ps_leg *leg, const struct ps_head *head, const struct ps_parts_extension *parts)
{
	struct til_ps_request *request = leg->request;
	bool was_replying = leg->rx.replying;

	leg->rx.replying = true;
	leg->rx.status = head->status;
	leg->rx.reply_bytes = head->bytes;
	leg->rx.received = head->flags & PS_FLAG_WINDOW ? head->bytes : 0;
	if (head->status || !request)
		return true;
	if (was_replying || leg->rx.windowed != !!(head->flags & PS_FLAG_WINDOW))
		return false;
	if (!request->kind->begin_reply)
		return head->bytes == leg->rx.result_bytes;
	leg->rx.status = (uint8_t)-request->kind->begin_reply(leg, head, parts);
	if (leg->rx.status)
		ps_request_note_error(request, -leg->rx.status, til_last_error());
	return true;
}

/* Returns how many bytes the head took, with route->arriving set if a body follows; or 0 if it is malformed. */
static inline size_t begin_message(struct ps_route *route, const uint8_t *data, size_t bytes)
{
	struct ps_parts_extension parts, *found_parts = NULL;
	size_t head_bytes = sizeof(struct ps_head);
	struct ps_head head;
	struct ps_leg *leg;

	if (bytes < sizeof(head))
		return 0;
	memcpy(&head, data, sizeof(head));
	leg = ps_leg_find(route, head.request);
	if (head.magic != PS_MAGIC || !leg || leg->rx.answered)
		return 0;
	if (head.flags & PS_FLAG_PARTS) {
		head_bytes += sizeof(parts);
		if (bytes < head_bytes)
			return 0;
		found_parts = memcpy(&parts, data + sizeof(head), sizeof(parts));
	}
	if ((head.status || head.op == PS_OP_WAITING) && head.op != PS_OP_MORE && leg->request)
		take_sentence(leg, &head, data + head_bytes, til_min(bytes - head_bytes, head.bytes));
	/* Every request is about to end with the job's failure, which must be this one's status too. */
	if (head.op == PS_OP_WAITING || head.status == ECONNABORTED)
		return head_bytes + til_min(bytes - head_bytes, head.bytes);
	if (head.op == PS_OP_REPLY ? !begin_reply(leg, &head, found_parts)
	                           : head.op != PS_OP_MORE || !leg->rx.replying || head.count != leg->rx.received)
		return 0;
	route->arriving = leg;
	return head_bytes;
}

/* Returns how many of @bytes belong to the arriving reply. */
static inline size_t take_body(struct ps_route *route, const uint8_t *data, size_t bytes, bool last_packet)
{
	struct ps_leg *leg = route->arriving;

	bytes = til_min(bytes, leg->rx.reply_bytes - leg->rx.received);
	if (bytes && leg->request && !leg->rx.status) {
		if (leg->request->kind->deliver)
			leg->request->kind->deliver(leg, data, bytes);
		else
			memcpy((uint8_t *)leg->result + leg->rx.received, data, bytes);
	}
	leg->rx.received += bytes;
	leg->rx.answered = leg->rx.received == leg->rx.reply_bytes;
	if (leg->rx.answered || last_packet)
		route->arriving = NULL;
	if (leg->rx.answered) {
		ps_leg_close_window(leg, !leg->rx.status);
		ps_leg_settle(leg);
	}
	return bytes;
}

void ps_route_receive(void *context, const struct til_payload *payload)
{
	struct ps_route *route = context;
	const uint8_t *data = payload->data, *end = data + payload->length;
	bool last_packet = payload->flags & TIL_PAYLOAD_LAST;

	if (!(payload->flags & TIL_PAYLOAD_FIRST)) {
		if (route->arriving && take_body(route, data, payload->length, last_packet) != payload->length)
			refuse_stream(route, "an answer that is longer than its head says");
		return;
	}
	do {
		size_t head_bytes = begin_message(route, data, (size_t)(end - data));

		if (!head_bytes) {
			refuse_stream(route, "a malformed answer");
			return;
		}
		data += head_bytes;
		if (route->arriving)
			data += take_body(route, data, (size_t)(end - data), last_packet);
	} while (data != end);
}
