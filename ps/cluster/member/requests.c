/*
 * The requests that a member makes of the scheduler. They have no deadline of their own: the scheduler times each one
 * out, and missed heartbeats end them if the scheduler is lost. With replicas they then wait for another scheduler.
 *
 * A scheduler may die when it has released only some of a barrier's callers. So with replicas a caller first learns the
 * barrier's number, and only then enters it. The next scheduler releases it if any node knows that number as passed.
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
	if (member->view && message.type == PS_BARRIER) {
		request->message.body = &request->barrier;
		request->message.bytes = sizeof(request->barrier);
	} else if (member->view) {
		ps_bytes_append(&request->question, message.body, message.bytes);
		member->view->lacks_memory |= request->question.broken;
		request->message.body = request->question.data;
		request->message.bytes = request->question.end;
	}
	ps_control_send_locked(member, &request->message);
	if (member->rejoin.phase != PS_IN_SESSION)
		ps_control_wake(member);
}

static void begin(struct ps_member *member, struct ps_control_request *request, struct ps_message message)
{
	pthread_mutex_lock(&member->lock);
	ps_request_begin_locked(member, request, message);
	pthread_mutex_unlock(&member->lock);
}

static void note_passed(struct ps_barrier_counts *counts, const struct ps_control_request *request)
{
	uint64_t *passed = &counts->passed[request->message.role];

	*passed = til_max(*passed, request->barrier);
	if (request->message.status)
		counts->checkpointed = til_max(counts->checkpointed, request->barrier);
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
		if (member->view && request->message.type == PS_BARRIER && !reply->status)
			note_passed(&member->view->barriers, request);
		if (member->view && request->message.type == PS_OPEN_TABLE && reply->status >= 0 &&
		    reply->number < PS_MAX_TABLES)
			member->view->table_limit = (uint32_t)til_max(member->view->table_limit, reply->number + 1);
		ps_message_text(reply, request->why, sizeof(request->why));
		if (reply->status >= 0 &&
		    (request->message.type == PS_FIND_TABLE || request->message.type == PS_GET_STATE))
			ps_bytes_append(&request->body, reply->body, reply->bytes);
	}
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

bool ps_requests_number_barrier(struct ps_member *member, const struct ps_message *message)
{
	struct ps_control_request *request;

	if (!member->view || message->role > PS_ALL_ROLES || !message->number)
		return false;
	pthread_mutex_lock(&member->lock);
	member->view->barriers.passed[message->role] =
	        til_max(member->view->barriers.passed[message->role], message->number - 1);
	TAILQ_FOREACH (request, &member->requests, link) {
		if (request->message.id == message->id && request->message.type == PS_BARRIER && !request->answered) {
			request->barrier = message->number;
			ps_control_send_locked(member, &request->message);
		}
	}
	pthread_mutex_unlock(&member->lock);
	return true;
}

void ps_requests_send_again(struct ps_member *member)
{
	struct ps_control_request *request;

	TAILQ_FOREACH (request, &member->requests, link) {
		request->unsent_since_ns = 0;
		if (!request->answered)
			ps_control_send_locked(member, &request->message);
	}
}

/* A worker that has finished does not wait long to say so, unless it has a state for the final checkpoint. */
static uint64_t patience_ns(const struct ps_member *member, const struct ps_message *message)
{
	if (message->type == PS_LEAVE && !member->has_sent_state)
		return ps_rejoin_parting_ns(member);
	return message->type == PS_BARRIER ? message->number : member->plan.config.timeout_ns;
}

uint64_t ps_requests_time_out(struct ps_member *member)
{
	struct ps_control_request *request;
	uint64_t next_ns = TIL_NEVER;

	TAILQ_FOREACH (request, &member->requests, link) {
		/* Once a scheduler is there, it answers within its own time for rebuilding the job. */
		if (request->answered ||
		    (request->message.type == PS_LEAVE && member->rejoin.phase == PS_REJOIN_ACCEPTED))
			continue;
		if (!request->unsent_since_ns)
			request->unsent_since_ns = member->now_ns;
		uint64_t wait_ns = patience_ns(member, &request->message);
		uint64_t deadline_ns = ps_after(request->unsent_since_ns, wait_ns);

		if (member->now_ns < deadline_ns) {
			next_ns = til_min(next_ns, deadline_ns);
			continue;
		}
		request->answered = true;
		request->status = ps_rejoin_explain(member, wait_ns,
		                                    wait_ns == member->plan.config.timeout_ns ? " (timeout)" : "");
		/* A worker that has given up must not be taken back as one that is still at work. */
		member->disconnected |= request->message.type == PS_LEAVE;
		snprintf(request->why, sizeof(request->why), "%s", til_last_error());
		pthread_cond_broadcast(&member->changed);
	}
	return next_ns;
}

void ps_request_end_locked(struct ps_member *member, struct ps_control_request *request)
{
	if (!request->is_listed)
		return;
	if (!request->answered && request->message.type == PS_BARRIER)
		ps_control_send_locked(member, &(struct ps_message){.type = PS_WITHDRAW, .id = request->message.id});
	TAILQ_REMOVE(&member->requests, request, link);
	request->is_listed = false;
	ps_bytes_free(&request->question);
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
	if (member->view && spec->options.consistency == TIL_PS_SYNC) {
		pthread_mutex_lock(&member->lock);
		member->view->has_opened_sync = true;
		pthread_mutex_unlock(&member->lock);
	}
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
