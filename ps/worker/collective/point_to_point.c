/* Messages between two members of a group. They are named tensors, whose names hold the tag and the group. */
#include "worker/collective/group.h"

#include <inttypes.h>
#include <stdio.h>

static void name_message(const struct til_ps_group *group, int tag, char name[TIL_PS_NAME_MAX])
{
	snprintf(name, TIL_PS_NAME_MAX, "tag %d in group %016" PRIx64, tag, group->id);
}

static int check_member(const struct til_ps_group *group, int rank)
{
	if ((uint32_t)rank < group->size)
		return 0;
	return til_fail(-EINVAL, "the group has no member %d: its ranks run from 0 to %u", rank, group->size - 1);
}

int ps_prepare_group_send(struct til_ps_request *request, struct til_ps_group *group, int to, int tag, const void *data,
                          size_t bytes)
{
	char name[TIL_PS_NAME_MAX];
	enum ps_loss loss;

	if (check_member(group, to))
		return -EINVAL;
	loss = group->worker->groups.losses[group->ranks[to]];
	if (loss)
		return til_fail(-EPIPE, "cannot send to worker %u, which %s", group->ranks[to], ps_loss_text(loss));
	name_message(group, tag, name);
	return ps_prepare_put(request, (int)group->ranks[to], name, data, bytes);
}

static int send_take(struct til_ps_request *request, uint32_t from)
{
	uint32_t shard = ps_shard_of_receiver(request->worker, request->worker->options.rank);
	struct ps_subrequest *sub = ps_subrequest_create(request, shard, PS_OP_TAKE, from);
	struct ps_parts_extension parts = {{strlen(request->receive.name)}};

	if (!sub)
		return -ENOMEM;
	sub->body[0] = (struct til_ps_part){request->receive.name, parts.bytes[0]};
	sub->result = request->result;
	sub->header.flags = PS_FLAG_PARTS;
	sub->header.bytes = parts.bytes[0];
	sub->header.count = request->timeout_ns;
	ps_subrequest_add_extension(sub, &parts, sizeof(parts));
	ps_subrequest_send(sub);
	return 0;
}

static int issue_receive(struct til_ps_request *request)
{
	struct til_ps_group *group = request->receive.group;
	bool is_last_member = group->lost_count && group->lost_count == group->size - 1;
	int status = send_take(request, request->receive.from);

	group->receives++;
	if (!status && request->receive.from == PS_FROM_ANYONE && is_last_member)
		status = send_take(request, PS_FROM_NOBODY);
	return status;
}

static int begin_message(struct ps_subrequest *sub, const struct ps_header *header,
                         const struct ps_parts_extension *parts)
{
	struct til_ps_request *request = sub->request;
	const struct til_ps_group *group = request->receive.group;

	(void)parts;
	if (sub->header.target == PS_FROM_NOBODY && !header->bytes)
		return 0;
	if (header->bytes != request->pulled_bytes)
		return til_fail(-EMSGSIZE,
		                "worker %u sent %" PRIu64 " bytes with %s, but worker %u receives %" PRIu64
		                "; give both the same size",
		                header->target, header->bytes, request->receive.name, request->worker->options.rank,
		                request->pulled_bytes);
	for (uint32_t rank = 0; request->receive.sender && rank < group->size; rank++)
		if (group->ranks[rank] == header->target)
			*request->receive.sender = (int)rank;
	ps_subrequest_expect_sends(sub, header->bytes);
	return 0;
}

static void end_receive(struct til_ps_request *request)
{
	ps_request_forget_sends(request);
	request->receive.group->receives--;
	ps_group_release(request->receive.group);
}

static const struct ps_request_kind receive_kind = {"a receive", issue_receive, begin_message, end_receive,
                                                    .shard_keeps_deadline = true};

int ps_prepare_group_receive(struct til_ps_request *request, struct til_ps_group *group, int from, int tag, void *data,
                             size_t bytes, int *sender)
{
	if (from != TIL_PS_ANYONE && check_member(group, from))
		return -EINVAL;
	if ((bytes && !data) || ps_worker_is_device_memory(request->worker, data, bytes))
		return til_fail(-EINVAL, "a receive's buffer is NULL, or is device memory");
	request->kind = &receive_kind;
	request->result = data;
	request->pulled_bytes = bytes;
	request->receive.group = group;
	request->receive.from = from == TIL_PS_ANYONE ? PS_FROM_ANYONE : group->ranks[from];
	request->receive.sender = sender;
	name_message(group, tag, request->receive.name);
	return 0;
}

void ps_cancel_receives(struct til_ps_group *group)
{
	struct ps_worker *worker = group->worker;
	struct til_ps_request *request;

	TAILQ_FOREACH (request, &worker->running, link)
		if (request->kind == &receive_kind && request->receive.group == group &&
		    request->receive.from == PS_FROM_ANYONE && send_take(request, PS_FROM_NOBODY))
			ps_worker_report_fatal(worker, "worker %u failed: %s", worker->options.rank, til_last_error());
}
