/*
 * The requests that a member makes of the scheduler. They have no deadline of their own: the scheduler times each one
 * out, and missed heartbeats end them if the scheduler is lost.
 */
#include "cluster/member/internal.h"

#include <errno.h>
#include <string.h>

/* Gives a request its result without asking the scheduler. */
static void settle(struct ps_control_request *request, int status)
{
	*request = (struct ps_control_request){.answered = true, .status = status};
	snprintf(request->why, sizeof(request->why), "%s", status < 0 ? til_last_error() : "");
}

void ps_request_begin_locked(struct ps_member *member, struct ps_control_request *request, struct ps_message message)
{
	if (!++member->last_request)
		member->last_request++;
	message.id = member->last_request;
	*request = (struct ps_control_request){.message = message, .is_listed = true};
	TAILQ_INSERT_TAIL(&member->requests, request, link);
	ps_control_send_locked(member, &message);
}

static void begin(struct ps_member *member, struct ps_control_request *request, struct ps_message message)
{
	pthread_mutex_lock(&member->lock);
	ps_request_begin_locked(member, request, message);
	pthread_mutex_unlock(&member->lock);
}

void ps_requests_answer(struct ps_member *member, const struct ps_message *reply)
{
	struct ps_control_request *request;

	pthread_mutex_lock(&member->lock);
	TAILQ_FOREACH (request, &member->requests, link) {
		if (request->message.id != reply->id || request->answered)
			continue;
		request->answered = true;
		request->status = reply->status;
		request->number = reply->number;
		ps_message_text(reply, request->why, sizeof(request->why));
		if (reply->status >= 0 &&
		    (request->message.type == PS_FIND_TABLE || request->message.type == PS_GET_STATE))
			ps_bytes_append(&request->body, reply->body, reply->bytes);
	}
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

void ps_request_end_locked(struct ps_member *member, struct ps_control_request *request)
{
	if (!request->is_listed)
		return;
	if (!request->answered && request->message.type == PS_BARRIER)
		ps_control_send_locked(member, &(struct ps_message){.type = PS_WITHDRAW, .id = request->message.id});
	TAILQ_REMOVE(&member->requests, request, link);
	request->is_listed = false;
}

int ps_request_result(const struct ps_control_request *request)
{
	if (request->status < 0)
		return til_fail(request->status, "%s", request->why);
	if (request->message.type == PS_OPEN_TABLE && request->number >= PS_MAX_TABLES)
		return til_fail(-EPROTO, "the scheduler gave a table an impossible id");
	return request->status;
}

int ps_member_poll(struct ps_member *member, struct ps_control_request *request)
{
	pthread_mutex_lock(&member->lock);
	int status = request->answered ? ps_request_result(request) : ps_member_outlook(member);

	if (request->answered || status != -EINPROGRESS)
		ps_request_end_locked(member, request);
	pthread_mutex_unlock(&member->lock);
	return status;
}

void ps_member_cancel(struct ps_member *member, struct ps_control_request *request)
{
	pthread_mutex_lock(&member->lock);
	ps_request_end_locked(member, request);
	pthread_mutex_unlock(&member->lock);
	ps_bytes_free(&request->body);
}

void ps_member_begin_leave(struct ps_member *member, struct ps_control_request *request)
{
	pthread_mutex_lock(&member->lock);
	bool first = member->welcome.membership.worker_rank >= 0 && !member->left;

	member->left = true;
	if (first)
		ps_request_begin_locked(member, request, (struct ps_message){.type = PS_LEAVE});
	pthread_mutex_unlock(&member->lock);
	if (!first)
		settle(request, ps_member_status(member));
}

void ps_member_begin_open_table(struct ps_member *member, struct ps_control_request *request,
                                const struct ps_table_spec *spec)
{
	struct ps_table_spec copy = *spec;
	struct ps_bytes body = {0};

	ps_code_spec(&(struct ps_codec){.out = &body}, &copy);
	if (body.broken)
		settle(request, til_fail(-ENOMEM, "no memory to open table \"%s\"", spec->name));
	else
		begin(member, request,
		      (struct ps_message){.type = PS_OPEN_TABLE, .body = body.data, .bytes = body.end});
	ps_bytes_free(&body);
}

void ps_member_begin_drop_table(struct ps_member *member, struct ps_control_request *request, uint32_t id)
{
	begin(member, request, (struct ps_message){.type = PS_ASK_TO_DROP_TABLE, .number = id});
}

void ps_member_begin_find_table(struct ps_member *member, struct ps_control_request *request, const char *name)
{
	begin(member, request, (struct ps_message){.type = PS_FIND_TABLE, .body = name, .bytes = strlen(name)});
}

int ps_member_found_table(struct ps_control_request *request, struct ps_served_table *table)
{
	struct ps_codec codec = {.next = request->body.data, .left = request->body.end};
	bool is_good =
	        ps_code_spec(&codec, &table->spec) && request->number < PS_MAX_TABLES && !ps_spec_check(&table->spec);

	ps_bytes_free(&request->body);
	table->id = (uint32_t)request->number;
	return is_good ? 0 : til_fail(-EPROTO, "the scheduler's table definition is malformed");
}

void ps_member_begin_barrier(struct ps_member *member, struct ps_control_request *request, unsigned roles,
                             unsigned calls, uint64_t timeout_ns)
{
	if (!roles || roles > PS_ALL_ROLES)
		settle(request, til_fail(-EINVAL, "%#x is not a set of roles", roles));
	else
		begin(member, request,
		      (struct ps_message){.type = PS_BARRIER,
		                          .role = roles,
		                          .rank = calls,
		                          .number = timeout_ns ? timeout_ns : member->plan.config.timeout_ns});
}

void ps_member_begin_checkpoint(struct ps_member *member, struct ps_control_request *request)
{
	begin(member, request, (struct ps_message){.type = PS_CHECKPOINT});
}

int ps_member_checkpoint_begin(struct ps_member *member)
{
	if (!*member->welcome.checkpoint_dir)
		return til_fail(-EINVAL, "the job has no place for checkpoints; set `checkpoint-dir`");
	pthread_mutex_lock(&member->lock);
	ps_request_end_locked(member, &member->checkpoint);
	ps_request_begin_locked(member, &member->checkpoint, (struct ps_message){.type = PS_CHECKPOINT});
	pthread_mutex_unlock(&member->lock);
	return ps_member_status(member);
}

void ps_member_begin_checkpoint_together(struct ps_member *member, struct ps_control_request *request)
{
	begin(member, request,
	      (struct ps_message){.type = PS_BARRIER,
	                          .status = 1,
	                          .role = TIL_PS_WORKER,
	                          .number = member->plan.config.timeout_ns});
}

void ps_member_begin_fetch_state(struct ps_member *member, struct ps_control_request *request)
{
	begin(member, request, (struct ps_message){.type = PS_GET_STATE});
}

void ps_member_begin_saved_seed(struct ps_member *member, struct ps_control_request *request, const char *table)
{
	begin(member, request,
	      (struct ps_message){.type = PS_GET_SEED, .body = table, .bytes = strnlen(table, TIL_PS_NAME_MAX)});
}
