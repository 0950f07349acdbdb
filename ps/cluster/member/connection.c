/* A member's connection to the scheduler: sends heartbeats, and acts on each message that arrives. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

void ps_control_send_locked(struct ps_member *member, const struct ps_message *message)
{
	if (member->disconnected)
		return;
	ps_message_put(&member->out, message);
	ps_socket_flush(member->fd, &member->out);
	if (ps_bytes_size(&member->out) || member->out.broken)
		eventfd_write(member->wake_fd, 1);
}

void ps_control_send(struct ps_member *member, const struct ps_message *message)
{
	pthread_mutex_lock(&member->lock);
	ps_control_send_locked(member, message);
	pthread_mutex_unlock(&member->lock);
}

/* Makes the failure final and ends every wait. @why replaces a cause from ps_member_fail() only if @overrides. */
static void finalize_failure(struct ps_member *member, int status, const char *why, bool overrides)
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

/* The connection is lost. @how follows the name of the scheduler's process in the error. */
static void disconnect(struct ps_member *member, const char *how)
{
	const char *name = member->welcome.scheduler_name;
	char why[TIL_ERROR_MAX];

	pthread_mutex_lock(&member->lock);
	bool expected = member->ended || member->closing;

	member->disconnected = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
	shutdown(member->fd, SHUT_WR);
	if (expected)
		return;
	if (!member->accepted) {
		finalize_failure(member, -EAGAIN, "what listens there does not answer as a tillite scheduler", false);
		return;
	}
	snprintf(why, sizeof(why), "%s%s %s", name,
	         strncmp(name, "the scheduler", 13) ? ", which hosts the scheduler," : "", how);
	finalize_failure(member, -ECONNABORTED, why, member->missed_heartbeats <= PS_HEARTBEATS_PER_TIMEOUT);
}

static bool on_welcome(struct ps_member *member, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_membership *info = &member->welcome.membership;

	if (member->welcomed || !ps_code_welcome(&codec, &member->welcome) || info->worker_capacity > PS_MAX_WORKERS ||
	    info->worker_count > info->worker_capacity || info->server_count > PS_MAX_SERVERS ||
	    info->reader_capacity > PS_MAX_READERS || (info->is_reader && info->reader_rank >= info->reader_capacity) ||
	    info->worker_rank < -1 || info->worker_rank >= (int)info->worker_capacity || info->server_rank < -1 ||
	    info->host_capacity > PS_MAX_SERVERS || info->host < -1 || info->host >= (int)info->host_capacity ||
	    info->server_rank >= (int)info->host_capacity || (info->host >= 0) != (info->lcores > 0) ||
	    !ps_code_map(&codec, &member->first_map, info->host_capacity))
		return false;
	info->restored_position = member->welcome.position;
	memset(member->workers_present, true, info->worker_count);
	memset(member->servers_present, true, info->server_count);
	member->welcomed = true;
	return true;
}

static void keep_first_hosts(struct ps_member *member, struct ps_host *hosts, uint32_t count)
{
	pthread_mutex_lock(&member->lock);
	member->hosts = hosts;
	member->has_hosts = true;
	member->host_count = count;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

static bool on_map(struct ps_member *member, const struct ps_message *message)
{
	struct ps_codec codec = ps_codec_reading(message);
	struct ps_partition_map *map = NULL;
	uint32_t count = message->rank;

	if (count > member->welcome.membership.host_capacity)
		return false;
	struct ps_host *hosts = calloc(count + 1, sizeof(*hosts));
	bool good = hosts;

	for (uint32_t rank = 0; good && rank < count; rank++)
		good = ps_code_host(&codec, &hosts[rank]);
	good = good && ps_code_map(&codec, &map, count) && map->count == member->first_map->count;
	if (good && member->events.map_changed)
		member->events.map_changed(member->events.context, map, hosts, count);
	if (good && message->id)
		ps_control_send(member, &(struct ps_message){.type = PS_MAP_SEEN, .number = map->epoch});
	if (good && !member->hosts)
		keep_first_hosts(member, hosts, count);
	else
		free(hosts);
	free(map);
	return good;
}

static void on_reply(struct ps_member *member, const struct ps_message *message)
{
	struct ps_control_request *request;

	pthread_mutex_lock(&member->lock);
	LIST_FOREACH (request, &member->requests, link) {
		if (request->id != message->id)
			continue;
		request->answered = true;
		request->status = message->status;
		request->number = message->number;
		ps_message_text(message, request->why, sizeof(request->why));
		if (request->body && message->status >= 0)
			ps_bytes_append(request->body, message->body, message->bytes);
	}
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

static void on_end(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->ended = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
}

static bool on_reader_presence(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = &member->welcome.membership;

	if (!info->lcores || message->rank >= info->reader_capacity || message->number > PS_WORKER_DIED)
		return false;
	member->events.presence(member->events.context, info->worker_capacity + message->rank,
	                        (enum ps_presence)message->number, (uint32_t)message->status);
	if (message->id)
		ps_control_send(
		        member,
		        &(struct ps_message){.type = PS_PRESENCE_SEEN, .role = TIL_PS_READER, .rank = message->rank});
	return true;
}

static bool on_presence(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = &member->welcome.membership;
	bool is_worker = message->role == TIL_PS_WORKER;

	if (message->rank >= (is_worker ? info->worker_capacity : info->server_count) ||
	    message->number > PS_WORKER_DIED)
		return false;
	pthread_mutex_lock(&member->lock);
	(is_worker ? member->workers_present : member->servers_present)[message->rank] =
	        message->number == PS_WORKER_JOINED;
	pthread_mutex_unlock(&member->lock);
	if (is_worker && (info->lcores || info->worker_rank >= 0))
		member->events.presence(member->events.context, message->rank, (enum ps_presence)message->number,
		                        (uint32_t)message->status);
	if (message->id)
		ps_control_send(member, &(struct ps_message){.type = PS_PRESENCE_SEEN, .rank = message->rank});
	return true;
}

static bool on_mail(struct ps_member *member, const struct ps_message *message)
{
	pthread_mutex_lock(&member->mail_lock);
	if (member->mail_handler)
		PS_CALL_BACK(member, member->mail_handler(member->mail_context, message->body, message->bytes));
	else
		ps_message_put(&member->early_mail, message);
	bool lost = member->early_mail.broken;

	pthread_mutex_unlock(&member->mail_lock);
	if (lost)
		ps_member_fail(member, "no memory for mail that has no handler yet", false);
	return true;
}

static bool on_task(struct ps_member *member, const struct ps_message *message)
{
	pthread_mutex_lock(&member->lock);
	ps_message_put(&member->tasks, message);
	bool lost = member->tasks.broken;

	pthread_cond_signal(&member->tasks_changed);
	pthread_mutex_unlock(&member->lock);
	if (lost)
		ps_member_fail(member, "no memory for the scheduler's requests", false);
	return true;
}

void ps_member_queue_map_work(struct ps_member *member)
{
	on_task(member, &(struct ps_message){.type = PS_MAP});
}

static bool on_checkpoint_message(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_member_events *events = &member->events;

	if (message->type == PS_HOLD)
		events->checkpoint_hold(events->context, message->id);
	else if (message->type == PS_ADVANCE)
		events->checkpoint_advance(events->context, message->id, message->number, message->body,
		                           message->bytes / sizeof(struct ps_round));
	else
		events->checkpoint_release(events->context);
	return true;
}

/* Handles the messages that call ps_member_events, which are valid only once the member has started. */
static bool act_in_job(struct ps_member *member, const struct ps_message *message)
{
	const struct ps_membership *info = &member->welcome.membership;

	pthread_mutex_lock(&member->lock);
	bool started = member->started, over = member->closing || member->failure_is_final;

	pthread_mutex_unlock(&member->lock);
	if (!started || over)
		return over;
	switch (message->type) {
	case PS_MAP:
		return member->welcomed && on_map(member, message);
	case PS_PRESENCE:
		return (message->role == TIL_PS_READER ? on_reader_presence : on_presence)(member, message);
	case PS_MAKE_TABLE:
	case PS_DROP_TABLE:
	case PS_CUT:
		return info->lcores && message->bytes <= PS_MAX_SHORT_BODY && on_task(member, message);
	case PS_LOAD:
	case PS_SWITCH:
		return info->lcores && member->plan.hello.serves_checkpoints && on_task(member, message);
	case PS_HOLD:
	case PS_ADVANCE:
	case PS_RELEASE:
		return info->worker_rank >= 0 && on_checkpoint_message(member, message);
	default:
		return false;
	}
}

static bool act_on_hello_reply(struct ps_member *member, const struct ps_message *message)
{
	char text[TIL_ERROR_MAX];

	if (message->type == PS_REFUSED) {
		finalize_failure(member, message->status, ps_message_text(message, text, sizeof(text)), true);
		return true;
	}
	if (message->type != PS_ACCEPTED || message->number < PS_MILLISECOND || message->number > TIL_NEVER / 16)
		return false;
	ps_message_text(message, member->welcome.scheduler_name, PS_NAME_SIZE);
	member->heartbeat_ns = message->number;
	member->next_heartbeat_ns = til_clock_ns() + member->heartbeat_ns;
	member->accepted = true;
	return true;
}

static bool act(struct ps_member *member, const struct ps_message *message)
{
	char text[TIL_ERROR_MAX];

	if (!member->accepted)
		return act_on_hello_reply(member, message);
	switch (message->type) {
	case PS_HEARTBEAT:
		return true;
	case PS_WELCOME:
		return on_welcome(member, message);
	case PS_REPLY:
		on_reply(member, message);
		return true;
	case PS_NOTICE:
		til_log(TIL_LOG_WARNING, "%s", ps_message_text(message, text, sizeof(text)));
		return true;
	case PS_FAILED:
		finalize_failure(member, message->status == -EAGAIN ? 0 : message->status,
		                 ps_message_text(message, text, sizeof(text)), true);
		return true;
	case PS_EXITING:
		member->scheduler_exiting = true;
		member->scheduler_exit_status = message->status;
		return true;
	case PS_END:
		on_end(member);
		return true;
	case PS_MAIL:
		return on_mail(member, message);
	default:
		return act_in_job(member, message);
	}
}

static void on_hang_up(struct ps_member *member)
{
	char how[96] = PS_LOST_CRASHED;

	if (member->scheduler_exiting)
		snprintf(how, sizeof(how), PS_LOST_EXITED, member->scheduler_exit_status);
	disconnect(member, how);
}

static void receive(struct ps_member *member)
{
	char data[PS_READ_BYTES];
	ssize_t bytes = recv(member->fd, data, sizeof(data), MSG_DONTWAIT);
	struct ps_message message;
	int whole;

	if (bytes <= 0) {
		if (!bytes || errno == ECONNRESET || errno == EPIPE)
			on_hang_up(member);
		else if (errno != EAGAIN && errno != EINTR)
			disconnect(member, "has become unreachable");
		return;
	}
	member->missed_heartbeats = 0;
	ps_bytes_append(&member->in, data, (size_t)bytes);
	while ((whole = ps_message_peek(&member->in, member->accepted ? PS_MAX_MAIL : PS_MAX_SHORT_BODY, &message))) {
		if (whole < 0 || !act(member, &message)) {
			disconnect(member, "sent a malformed message");
			return;
		}
		ps_bytes_consume(&member->in, PS_HEADER_BYTES + message.bytes);
	}
}

static void on_heartbeat_timer(struct ps_member *member)
{
	char how[160];

	member->next_heartbeat_ns = til_clock_ns() + member->heartbeat_ns;
	if (++member->missed_heartbeats <= PS_HEARTBEATS_PER_TIMEOUT) {
		ps_control_send(member, &(struct ps_message){.type = PS_HEARTBEAT});
		return;
	}
	snprintf(how, sizeof(how), PS_LOST_SILENT, ps_seconds(member->heartbeat_ns * PS_HEARTBEATS_PER_TIMEOUT));
	disconnect(member, how);
}

void ps_control_poll(struct ps_member *member, uint64_t deadline_ns)
{
	struct pollfd waits[] = {{.fd = member->fd, .events = POLLIN}, {.fd = member->wake_fd, .events = POLLIN}};

	pthread_mutex_lock(&member->lock);

	ps_socket_flush(member->fd, &member->out);
	if (ps_bytes_size(&member->out))
		waits[0].events |= POLLOUT;
	uint64_t cause_ns = member->failure && !member->failure_is_final ? member->cause_deadline_ns : TIL_NEVER;
	bool out_of_memory = member->out.broken || member->in.broken;

	pthread_mutex_unlock(&member->lock);
	if (out_of_memory) {
		finalize_failure(member, -ENOMEM, "no memory for the job's mail", false);
		disconnect(member, "is out of reach");
		return;
	}
	deadline_ns = til_min(til_min(deadline_ns, cause_ns), member->accepted ? member->next_heartbeat_ns : TIL_NEVER);
	poll(waits, 2, ps_milliseconds_until(deadline_ns));
	if (waits[1].revents)
		eventfd_read(member->wake_fd, &(eventfd_t){0});
	if (waits[0].revents & ~POLLOUT)
		receive(member);
	if (til_clock_ns() >= cause_ns)
		finalize_failure(member, 0, "", false);
	if (member->accepted && !member->disconnected && til_clock_ns() >= member->next_heartbeat_ns)
		on_heartbeat_timer(member);
}

void *ps_control_run(void *context)
{
	struct ps_member *member = context;

	for (;;) {
		pthread_mutex_lock(&member->lock);
		bool done = member->closing || member->disconnected;

		pthread_mutex_unlock(&member->lock);
		if (done)
			return NULL;
		ps_control_poll(member, TIL_NEVER);
	}
}
