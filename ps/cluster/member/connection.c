/* A member's connection to the scheduler: its bytes, its heartbeats and its loss. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <string.h>

/* How long a member that has failed waits for the scheduler to name an earlier cause. */
#define CAUSE_WAIT_NS (1000 * PS_MILLISECOND)

void ps_control_wake(struct ps_member *member)
{
	if (member->wake)
		member->wake(member);
}

void ps_control_send_locked(struct ps_member *member, const struct ps_message *message)
{
	bool is_expected = member->rejoin.phase == PS_IN_SESSION ||
	                   (member->rejoin.phase == PS_REJOIN_ACCEPTED && message->type == PS_HEARTBEAT);

	if (member->connection != PS_CONNECTION_OPEN || !is_expected)
		return;
	ps_message_put(&member->out, message);
	if (member->flush)
		member->flush(member);
}

void ps_control_send(struct ps_member *member, const struct ps_message *message)
{
	pthread_mutex_lock(&member->lock);
	ps_control_send_locked(member, message);
	pthread_mutex_unlock(&member->lock);
}

struct ps_bytes *ps_member_output(struct ps_member *member)
{
	return &member->out;
}

enum ps_connection_state ps_member_connection(struct ps_member *member)
{
	return member->connection;
}

void ps_member_connected(struct ps_member *member, uint64_t now_ns)
{
	struct ps_bytes body = {0};

	member->now_ns = now_ns;
	if (member->welcomed) {
		ps_rejoin_ask(member);
		return;
	}
	ps_code_hello(&(struct ps_codec){.out = &body}, &member->plan.hello);
	pthread_mutex_lock(&member->lock);
	member->connection = PS_CONNECTION_OPEN;
	ps_message_put_body(&member->out,
	                    (struct ps_message){.type = PS_HELLO, .id = PS_CONTROL_MAGIC, .number = PS_CONTROL_VERSION},
	                    &body);
	pthread_mutex_unlock(&member->lock);
}

/* The connection is lost. @how follows the name of the scheduler's process in the error. */
static void disconnect(struct ps_member *member, const char *how)
{
	const char *name = member->welcome.scheduler_name;
	char why[TIL_ERROR_MAX];

	pthread_mutex_lock(&member->lock);
	bool expected = member->ended || member->closing;

	member->connection = PS_CONNECTION_CLOSING;
	member->disconnected = true;
	pthread_cond_broadcast(&member->changed);
	pthread_mutex_unlock(&member->lock);
	if (expected)
		return;
	/* A scheduler that is started again gathers the job anew. */
	if (member->accepted && !member->welcomed && !member->failure && member->scheduler_may_return) {
		member->accepted = false;
		ps_member_finalize_failure(member, -EAGAIN, "the scheduler has gone, and no other has taken its place",
		                           false);
		return;
	}
	if (!member->accepted) {
		ps_member_finalize_failure(member, -EAGAIN, "what listens there does not answer as a tillite scheduler",
		                           false);
		return;
	}
	snprintf(why, sizeof(why), "%s%s %s", name,
	         strncmp(name, "the scheduler", 13) ? ", which hosts the scheduler," : "", how);
	ps_member_finalize_failure(member, -ECONNABORTED, why,
	                           !member->view && member->missed_heartbeats <= PS_HEARTBEATS_PER_TIMEOUT);
}

/* With replicas the job outlives its scheduler. */
static void lose_scheduler(struct ps_member *member, const char *how)
{
	pthread_mutex_lock(&member->lock);
	bool goes_on = member->view && !member->failure && !member->ended && !member->closing;

	pthread_mutex_unlock(&member->lock);
	if (goes_on)
		ps_rejoin_hang_up(member, how);
	else
		disconnect(member, how);
}

void ps_member_lose(struct ps_member *member, int error, uint64_t now_ns)
{
	char how[96] = PS_LOST_CRASHED;

	member->now_ns = now_ns;
	if (member->scheduler_exiting)
		snprintf(how, sizeof(how), PS_LOST_EXITED, member->scheduler_exit_status);
	if (member->connection != PS_CONNECTION_CLOSING)
		lose_scheduler(member, error ? "has become unreachable" : how);
	ps_bytes_free(&member->in);
	pthread_mutex_lock(&member->lock);
	member->connection = PS_CONNECTION_NONE;
	ps_bytes_free(&member->out);
	pthread_mutex_unlock(&member->lock);
}

void ps_member_receive(struct ps_member *member, const void *data, size_t bytes, uint64_t now_ns)
{
	struct ps_message message;
	int whole;

	member->now_ns = now_ns;
	if (member->connection != PS_CONNECTION_OPEN)
		return;
	member->missed_heartbeats = 0;
	ps_bytes_append(&member->in, data, bytes);
	while ((whole = ps_message_peek(&member->in, member->accepted ? PS_MAX_MAIL : PS_MAX_SHORT_BODY, &message))) {
		if (whole < 0 || !ps_member_act(member, &message)) {
			(member->rejoin.phase == PS_IN_SESSION ? disconnect
			                                       : lose_scheduler)(member, "sent a malformed message");
			return;
		}
		ps_bytes_consume(&member->in, PS_HEADER_BYTES + message.bytes);
	}
}

static void on_heartbeat_timer(struct ps_member *member)
{
	char how[160];

	member->next_heartbeat_ns = member->now_ns + member->heartbeat_ns;
	if (++member->missed_heartbeats <= PS_HEARTBEATS_PER_TIMEOUT) {
		ps_control_send(member, &(struct ps_message){.type = PS_HEARTBEAT});
		return;
	}
	snprintf(how, sizeof(how), PS_LOST_SILENT, ps_seconds(member->heartbeat_ns * PS_HEARTBEATS_PER_TIMEOUT),
	         "heartbeat-timeout");
	lose_scheduler(member, how);
}

static uint64_t await_cause(struct ps_member *member)
{
	if (!member->failure || member->failure_is_final)
		return TIL_NEVER;
	if (!member->cause_deadline_ns)
		member->cause_deadline_ns = member->now_ns + CAUSE_WAIT_NS;
	if (member->now_ns < member->cause_deadline_ns && member->rejoin.phase == PS_IN_SESSION)
		return member->cause_deadline_ns;
	ps_member_finalize_failure(member, 0, "", false);
	return TIL_NEVER;
}

static bool has_heartbeat(const struct ps_member *member)
{
	return member->accepted && member->connection == PS_CONNECTION_OPEN;
}

uint64_t ps_member_tick(struct ps_member *member, uint64_t now_ns)
{
	member->now_ns = now_ns;
	pthread_mutex_lock(&member->lock);
	bool out_of_memory = member->out.broken || member->in.broken;
	bool has_forgotten = member->view && member->view->lacks_memory;

	pthread_mutex_unlock(&member->lock);
	if (out_of_memory && member->connection == PS_CONNECTION_OPEN) {
		ps_member_finalize_failure(member, -ENOMEM, "no memory for the job's mail", false);
		disconnect(member, "is out of reach");
	}
	if (has_forgotten)
		ps_member_fail(member, "no memory for what a restarted scheduler would need", false);
	if (has_heartbeat(member) && now_ns >= member->next_heartbeat_ns)
		on_heartbeat_timer(member);
	uint64_t next_ns = await_cause(member);

	if (member->has_hosts && member->events.tick && !member->failure)
		next_ns = til_min(next_ns, member->events.tick(member->events.context, now_ns));
	if (member->rejoin.phase != PS_IN_SESSION)
		next_ns = til_min(next_ns, ps_rejoin_tick(member));
	return has_heartbeat(member) ? til_min(next_ns, member->next_heartbeat_ns) : next_ns;
}
