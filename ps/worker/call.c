/* Calls to custom handlers, and named tensors, which are calls to a shard's mailbox. */
#include "worker/state.h"

#include <inttypes.h>
#include <string.h>

/* Up to this size, copying a message's parts together costs less than a WRITE for each. */
#define JOINED_BYTES_MAX (PS_SEND_MAX - PS_HEADER_MAX)

static int issue_call(struct til_ps_request *request)
{
	struct ps_subrequest *sub =
	        ps_subrequest_create(request, request->call.shard, request->call.op, request->call.target);
	struct ps_parts_extension parts;

	if (!sub)
		return -ENOMEM;
	for (int part = 0; part < TIL_PS_MAX_PARTS; part++) {
		sub->body[part] = request->call.message.parts[part];
		parts.bytes[part] = sub->body[part].bytes;
	}
	if (request->values)
		sub->body[0] = (struct til_ps_part){(void *)request->values, request->pushed_bytes};
	sub->header.flags = PS_FLAG_PARTS;
	sub->header.bytes = request->pushed_bytes;
	sub->header.count = request->timeout_ns;
	ps_subrequest_add_extension(sub, &parts, sizeof(parts));
	ps_subrequest_send(sub);
	return 0;
}

static int allocate_answer(struct ps_subrequest *sub, const struct ps_header *header,
                           const struct ps_parts_extension *parts)
{
	struct til_ps_request *request = sub->request;
	uint64_t left = header->bytes;

	for (int i = 0; parts && i < TIL_PS_MAX_PARTS && parts->bytes[i] <= left; i++) {
		struct til_ps_part *part = &request->call.answer.parts[i];

		left -= parts->bytes[i];
		if (request->call.reply && parts->bytes[i] > (part->data ? part->bytes : 0)) {
			part->data = malloc(parts->bytes[i]);
			if (!part->data)
				return til_fail(-ENOMEM, "out of memory for an answer of %" PRIu64 " bytes",
				                header->bytes);
			request->call.allocated |= 1u << i;
		}
		part->bytes = parts->bytes[i];
		if (i == TIL_PS_MAX_PARTS - 1 && !left) {
			request->pulled_bytes = header->bytes;
			ps_subrequest_expect_sends(sub, header->bytes);
			return 0;
		}
	}
	return til_fail(-EPROTO, "%s sent an answer whose parts do not add up", sub->conn->shard->name);
}

static void deliver_parts(struct ps_subrequest *sub, const uint8_t *data, size_t bytes)
{
	if (sub->request->call.reply)
		ps_scatter(sub->request->call.answer.parts, sub->rx.received, data, bytes);
}

static void end_call(struct til_ps_request *request)
{
	const struct til_ps_message *answer = &request->call.answer;

	ps_request_forget_sends(request);
	if (request->status) {
		for (int i = 0; i < TIL_PS_MAX_PARTS; i++)
			if (request->call.allocated & 1u << i)
				free(answer->parts[i].data);
	} else if (request->call.op == PS_OP_TAKE) {
		*(void **)request->result = answer->parts[0].data;
		*request->call.taken_bytes = answer->parts[0].bytes;
	} else if (request->call.reply) {
		*request->call.reply = *answer;
	}
}

static int join_small_parts(struct til_ps_request *request)
{
	int status = ps_buffer_reserve(&request->staged, request->pushed_bytes);

	if (!status) {
		ps_gather(request->staged.data, request->call.message.parts);
		request->values = request->staged.data;
	}
	return status;
}

static int prepare(struct til_ps_request *request, enum ps_op op, uint32_t shard, uint32_t target,
                   const struct til_ps_message *message, struct til_ps_message *reply)
{
	static const struct ps_request_kind call = {"a call", issue_call, allocate_answer, end_call, deliver_parts};
	static const struct ps_request_kind take = {"a receive", issue_call,    allocate_answer,
	                                            end_call,    deliver_parts, true};

	request->kind = op == PS_OP_TAKE ? &take : &call;
	request->values = NULL;
	request->call.op = (uint8_t)op;
	request->call.shard = shard;
	request->call.target = target;
	request->call.message = *message;
	request->call.answer = reply ? *reply : (struct til_ps_message){0};
	request->call.reply = reply;
	request->call.allocated = 0;
	for (int i = 0; i < TIL_PS_MAX_PARTS; i++) {
		const struct til_ps_part *part = &message->parts[i];

		if ((part->bytes && !part->data) || part->bytes > PS_MAX_MESSAGE_BYTES)
			return til_fail(-EINVAL, "part %d of a message is NULL, or above the limit of 2^40 bytes", i);
		if (ps_worker_is_device_memory(request->worker, part->data, part->bytes) ||
		    ps_worker_is_device_memory(request->worker, request->call.answer.parts[i].data, 1))
			return til_fail(-EINVAL, "only dense requests and collectives can move device memory");
		request->pushed_bytes += part->bytes;
	}
	return request->pushed_bytes && request->pushed_bytes <= JOINED_BYTES_MAX ? join_small_parts(request) : 0;
}

int ps_prepare_call(struct til_ps_request *request, uint32_t shard, unsigned service,
                    const struct til_ps_message *message, struct til_ps_message *reply)
{
	static const struct til_ps_message empty;

	if (service >= TIL_PS_MAX_SERVICES)
		return til_fail(-EINVAL, "service %u is not below %d", service, TIL_PS_MAX_SERVICES);
	return prepare(request, PS_OP_CALL, shard, service, message ? message : &empty, reply);
}

static int name_tensor(struct til_ps_request *request, int other, const char *name, struct til_ps_message *message)
{
	uint32_t workers = request->worker->options.worker_capacity;
	size_t length = name ? strnlen(name, TIL_PS_NAME_MAX) : TIL_PS_NAME_MAX;

	if (other < 0 || (uint32_t)other >= workers)
		return til_fail(-EINVAL, "there is no worker %d: ranks run from 0 to %u", other, workers - 1);
	if (length == TIL_PS_NAME_MAX)
		return til_fail(-EINVAL, "a tensor needs a name of less than %d bytes", TIL_PS_NAME_MAX);
	message->parts[0] = (struct til_ps_part){memcpy(request->call.name, name, length), length};
	return 0;
}

int ps_prepare_put(struct til_ps_request *request, int to, const char *name, const void *data, size_t bytes)
{
	struct til_ps_message message = {.parts[1] = {(void *)data, bytes}};
	int status = name_tensor(request, to, name, &message);

	return status ? status
	              : prepare(request, PS_OP_PUT, ps_shard_of_receiver(request->worker, (uint32_t)to), (uint32_t)to,
	                        &message, NULL);
}

int ps_prepare_take(struct til_ps_request *request, int from, const char *name, void **data, size_t *bytes)
{
	uint32_t shard = ps_shard_of_receiver(request->worker, request->worker->options.rank);
	struct til_ps_message message = {0};
	int status = name_tensor(request, from, name, &message);

	if (!status && (!data || !bytes))
		return til_fail(-EINVAL, "a receive needs somewhere to put the tensor's address and size");
	request->result = data;
	request->call.taken_bytes = bytes;
	request->call.answer = (struct til_ps_message){0};
	return status ? status : prepare(request, PS_OP_TAKE, shard, (uint32_t)from, &message, &request->call.answer);
}
