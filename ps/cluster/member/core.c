/* A member's life, as far as it needs no I/O: its start, its end and its failure. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

_Thread_local const struct ps_member *ps_calling_back;

struct ps_member *ps_member_new(const struct ps_plan *plan, const struct til_ps_options *options)
{
	struct ps_member *member = calloc(1, sizeof(*member));

	if (!member)
		return NULL;
	member->plan = *plan;
	if (options)
		member->options = *options;
	member->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	member->mail_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	member->changed = member->tasks_changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	TAILQ_INIT(&member->requests);
	return member;
}

void ps_member_free(struct ps_member *member)
{
	ps_bytes_free(&member->in);
	ps_bytes_free(&member->out);
	ps_bytes_free(&member->tasks);
	ps_bytes_free(&member->taken_tasks);
	ps_bytes_free(&member->early_mail);
	ps_bytes_free(&member->rejoin.mail);
	ps_bytes_free(&member->rejoin.next_state);
	ps_view_free(member->view, ps_member_info(member));
	free(member->first_map);
	free(member);
}

const struct ps_membership *ps_member_info(const struct ps_member *member)
{
	return &member->welcome.membership;
}

const struct ps_partition_map *ps_member_first_map(const struct ps_member *member)
{
	return member->first_map;
}

int ps_member_poll_join(struct ps_member *member)
{
	if (!member->failure)
		return member->welcomed ? 0 : -EINPROGRESS;
	if (member->accepted || member->failure == -EAGAIN)
		return til_fail(member->failure, "%s", member->why);
	return til_fail(member->failure, "the scheduler at %s refused this process: %s", member->plan.address,
	                member->why);
}

void ps_member_join_again(struct ps_member *member)
{
	ps_bytes_free(&member->in);
	ps_bytes_free(&member->out);
	member->connection = PS_CONNECTION_WANTED;
	member->failure = 0;
	member->failure_is_final = member->disconnected = false;
}

void ps_member_begin_start(struct ps_member *member, const char *endpoint_address,
                           const struct ps_member_events *events)
{
	const struct ps_membership *info = ps_member_info(member);
	struct ps_message start = {.type = PS_START,
	                           .status = member->lacks_network_port,
	                           .body = endpoint_address,
	                           .bytes = strlen(endpoint_address)};

	member->events = *events;
	for (uint32_t rank = 0; info->lcores && rank < info->worker_count; rank++)
		events->presence(events->context, rank, PS_WORKER_JOINED, 0);
	pthread_mutex_lock(&member->lock);
	member->started = true;
	if (member->view)
		ps_view_keep(member->view, &member->view->start, &start);
	ps_control_send_locked(member, &start);
	pthread_mutex_unlock(&member->lock);
}

int ps_member_outlook(const struct ps_member *member)
{
	if (member->failure_is_final || (member->failure && member->disconnected))
		return til_fail(-ECONNABORTED, "%s", member->why);
	if (member->disconnected && member->ended)
		return til_fail(-EPIPE, "the job has ended");
	if (member->disconnected && member->left && member->view)
		return til_fail(-EPIPE, "this worker has left the job");
	return -EINPROGRESS;
}

static int poll_flag(struct ps_member *member, const bool *done)
{
	pthread_mutex_lock(&member->lock);
	int status = *done ? 0 : ps_member_outlook(member);

	pthread_mutex_unlock(&member->lock);
	return status;
}

int ps_member_poll_start(struct ps_member *member)
{
	return poll_flag(member, &member->has_hosts);
}

int ps_member_poll_end(struct ps_member *member)
{
	return poll_flag(member, &member->ended);
}

void ps_member_say_goodbye(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->closing = true;
	ps_control_send_locked(member, &(struct ps_message){.type = PS_GOODBYE});
	pthread_mutex_unlock(&member->lock);
}

void ps_member_fail(struct ps_member *member, const char *why, bool aborts)
{
	pthread_mutex_lock(&member->lock);
	if (!member->failure) {
		snprintf(member->why, sizeof(member->why), "%s", why);
		member->failure = -ECONNABORTED;
		ps_control_send_locked(member, &(struct ps_message){.type = PS_FAIL,
		                                                    .status = aborts,
		                                                    .body = member->why,
		                                                    .bytes = strlen(member->why)});
		ps_control_wake(member);
	}
	pthread_mutex_unlock(&member->lock);
}

void ps_member_finalize_failure(struct ps_member *member, int status, const char *why, bool overrides)
{
	pthread_mutex_lock(&member->lock);
	bool announce = !member->failure_is_final && member->started && !member->closing;

	if (!member->failure_is_final && (overrides || !member->failure)) {
		snprintf(member->why, sizeof(member->why), "%s", why);
		member->failure = status < 0 ? status : -ECONNABORTED;
	}
	member->failure_is_final = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
	if (announce)
		member->events.failed(member->events.context, member->why);
}

int ps_member_status(struct ps_member *member)
{
	if (!member->failure)
		return 0;
	pthread_mutex_lock(&member->lock);
	int status = til_fail(-ECONNABORTED, "%s", member->why);

	pthread_mutex_unlock(&member->lock);
	return status;
}

bool ps_member_is_node(const struct ps_member *member, enum til_ps_role role, int rank)
{
	const struct ps_membership *info = &member->welcome.membership;
	uint32_t count = role == TIL_PS_WORKER   ? info->worker_capacity
	                 : role == TIL_PS_SERVER ? (info->server_count ? info->host_capacity : 0)
	                                         : role == TIL_PS_SCHEDULER;

	return rank >= 0 && (uint32_t)rank < count;
}

bool ps_member_is_present(struct ps_member *member, enum til_ps_role role, int rank)
{
	if (!ps_member_is_node(member, role, rank))
		return false;
	pthread_mutex_lock(&member->lock);
	bool present = role == TIL_PS_WORKER   ? member->workers_present[rank]
	               : role == TIL_PS_SERVER ? member->servers_present[rank]
	                                       : !member->disconnected && member->rejoin.phase == PS_IN_SESSION;

	pthread_mutex_unlock(&member->lock);
	return present;
}
