/*
 * A member of a job with replicas whose scheduler has gone. It goes on working, and dials until a new one is there:
 *
 *   REJOIN ->    <- ACCEPTED    its view, VIEW_END ->    <- REJOINED    whatever is still unanswered ->
 *
 * scheduler/recovery.c is the other side.
 */
#include "cluster/member/internal.h"

#include <errno.h>
#include <string.h>

/* The pause between two dials grows with the time waited, so that a prompt restart is found almost at once. */
#define SHORTEST_PAUSE_NS (10 * PS_MILLISECOND)
#define LONGEST_PAUSE_NS (200 * PS_MILLISECOND)
/* A supervisor starts a scheduler again sooner than this. */
#define PARTING_NS (10000 * PS_MILLISECOND)

enum {
	CHECKS_PER_TIMEOUT = 8 /* Of whether a server is still used. Each sends a packet to every worker. */
};

void ps_rejoin_hang_up(struct ps_member *member, const char *how)
{
	struct ps_rejoin *rejoin = &member->rejoin;
	bool is_news = rejoin->phase == PS_IN_SESSION;

	pthread_mutex_lock(&member->lock);
	member->connection = PS_CONNECTION_CLOSING;
	rejoin->phase = PS_REDIALING;
	rejoin->session++;
	pthread_mutex_unlock(&member->lock);
	if (is_news) {
		rejoin->lost_ns = rejoin->needed_ns = rejoin->checked_ns = member->now_ns;
		snprintf(rejoin->how, sizeof(rejoin->how), "%s", how);
		*rejoin->refusal = '\0';
		til_log(TIL_LOG_WARNING,
		        "%s %s. Pushes and pulls go on, but no server can be replaced until it is started again at %s",
		        member->welcome.scheduler_name, how, member->plan.address);
	}
	rejoin->dial_ns =
	        member->now_ns + til_min(SHORTEST_PAUSE_NS + (member->now_ns - rejoin->lost_ns) / 16, LONGEST_PAUSE_NS);
	/* The checkpoint has died with the scheduler. */
	if (member->is_held)
		member->events.checkpoint_release(member->events.context);
	member->is_held = false;
}

void ps_rejoin_ask(struct ps_member *member)
{
	const struct ps_membership *info = ps_member_info(member);
	uint32_t rank = info->is_reader ? info->reader_rank : (uint32_t)(info->lcores ? info->host : info->worker_rank);
	struct ps_bytes body = {0};

	ps_code_hello(&(struct ps_codec){.out = &body}, &member->plan.hello);
	ps_bytes_append(&body, info->token, PS_TOKEN_BYTES);
	member->missed_heartbeats = 0;
	member->next_heartbeat_ns = member->now_ns + member->heartbeat_ns;
	member->scheduler_exiting = false;
	pthread_mutex_lock(&member->lock);
	member->connection = PS_CONNECTION_OPEN;
	member->rejoin.phase = PS_REJOIN_ASKED;
	ps_message_put_body(&member->out,
	                    (struct ps_message){.type = PS_REJOIN,
	                                        .id = PS_CONTROL_MAGIC,
	                                        .status = (int32_t)info->incarnation,
	                                        .rank = rank,
	                                        .number = PS_CONTROL_VERSION},
	                    &body);
	pthread_mutex_unlock(&member->lock);
}

void ps_rejoin_send_view(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->rejoin.phase = PS_REJOIN_ACCEPTED;
	member->rejoin.has_newer_state = false;
	ps_view_write(member->view, ps_member_info(member), &member->out);
	pthread_mutex_unlock(&member->lock);
}

/* Only a scheduler of this very job can end it. Any other may yet make way for one. */
void ps_rejoin_refused(struct ps_member *member, const struct ps_message *message)
{
	char text[TIL_ERROR_MAX];

	ps_message_text(message, text, sizeof(text));
	if (message->status == -ECONNABORTED)
		ps_member_finalize_failure(member, message->status, text, true);
	else
		snprintf(member->rejoin.refusal, sizeof(member->rejoin.refusal), " (one there says: %.200s)", text);
}

/* A worker has gone on training since it sent its view. */
static void send_progress(struct ps_member *member)
{
	const struct ps_known_worker *own = &member->view->workers[ps_member_info(member)->worker_rank];
	struct ps_message state;

	if (member->rejoin.has_newer_state)
		ps_bytes_append(&member->out, own->state.data, own->state.end);
	ps_bytes_append(&member->out, own->position.data, own->position.end);
	if (ps_message_peek(&member->rejoin.next_state, PS_MAX_MAIL, &state) > 0)
		ps_message_put(&member->out,
		               &(struct ps_message){.type = PS_STATE, .body = state.body, .bytes = state.bytes});
}

bool ps_rejoin_finish(struct ps_member *member)
{
	struct ps_rejoin *rejoin = &member->rejoin;

	if (rejoin->phase != PS_REJOIN_ACCEPTED)
		return false;
	pthread_mutex_lock(&member->lock);
	rejoin->phase = PS_IN_SESSION;
	if (ps_member_info(member)->worker_rank >= 0)
		send_progress(member);
	ps_bytes_append(&member->out, rejoin->mail.data, rejoin->mail.end);
	member->out.broken |= rejoin->mail.broken;
	ps_bytes_free(&rejoin->mail);
	ps_requests_send_again(member);
	pthread_mutex_unlock(&member->lock);
	til_log(TIL_LOG_INFO, "%s has taken over, after %.3g s", member->welcome.scheduler_name,
	        ps_seconds(member->now_ns - rejoin->lost_ns));
	return !ps_member_info(member)->lcores || ps_tasks_add(member, &(struct ps_message){.type = PS_REJOINED});
}

int ps_rejoin_explain(const struct ps_member *member, uint64_t waited_ns, const char *setting)
{
	return til_fail(-ETIMEDOUT,
	                "waited %.3g s%s for a scheduler at %s%s, since the last one %s; start it again with the same "
	                "settings",
	                ps_seconds(waited_ns), setting, member->plan.address, member->rejoin.refusal,
	                member->rejoin.how);
}

/* Other workers may be waiting for this one to leave, and must not time out first. */
uint64_t ps_rejoin_parting_ns(const struct ps_member *member)
{
	return til_min(member->plan.config.timeout_ns / 4, PARTING_NS);
}

static bool has_every_worker_left(const struct ps_member *member)
{
	bool has_one_left = false;

	for (uint32_t rank = 0; rank < ps_member_info(member)->worker_capacity; rank++) {
		if (member->workers_present[rank])
			return false;
		has_one_left |= member->view->presences[rank].presence == PS_WORKER_LEFT;
	}
	return has_one_left;
}

/* With no final checkpoint to take, a server needs no scheduler to tell it that the job is over. */
static void end_if_over(struct ps_member *member)
{
	if (*member->welcome.checkpoint_dir || member->now_ns - member->rejoin.lost_ns < ps_rejoin_parting_ns(member))
		return;
	pthread_mutex_lock(&member->lock);
	if (has_every_worker_left(member)) {
		member->ended = member->disconnected = true;
		pthread_cond_broadcast(&member->changed);
	}
	pthread_mutex_unlock(&member->lock);
}

/* Whether this process has a reason to go on without a scheduler. A worker or a reader is its program's to end. */
static bool is_needed(struct ps_member *member)
{
	if (!member->has_hosts)
		return false;
	return !ps_member_info(member)->lcores ||
	       (member->events.is_in_use && member->events.is_in_use(member->events.context));
}

static void give_up_if_idle(struct ps_member *member)
{
	uint64_t timeout_ns = member->plan.hello.join_timeout_ns;

	if (member->now_ns - member->rejoin.checked_ns < timeout_ns / CHECKS_PER_TIMEOUT)
		return;
	member->rejoin.checked_ns = member->now_ns;
	if (is_needed(member))
		member->rejoin.needed_ns = member->now_ns;
	if (member->now_ns - member->rejoin.needed_ns < timeout_ns)
		return;
	ps_rejoin_explain(member, timeout_ns,
	                  member->has_hosts ? " (join-timeout), with no worker connected," : " (join-timeout)");
	ps_member_finalize_failure(member, -ECONNABORTED, til_last_error(), false);
}

uint64_t ps_rejoin_tick(struct ps_member *member)
{
	struct ps_rejoin *rejoin = &member->rejoin;

	if (member->has_hosts && ps_member_info(member)->lcores && !member->disconnected)
		ps_presence_note_finished(member);
	if (rejoin->phase == PS_REDIALING && ps_member_info(member)->lcores)
		end_if_over(member);
	if (rejoin->phase != PS_REJOIN_ACCEPTED && !member->disconnected)
		give_up_if_idle(member);
	pthread_mutex_lock(&member->lock);
	uint64_t next_ns = til_min(ps_requests_time_out(member), member->now_ns + LONGEST_PAUSE_NS);

	member->disconnected |= member->failure_is_final;
	if (member->disconnected && member->connection != PS_CONNECTION_NONE)
		member->connection = PS_CONNECTION_CLOSING;
	if (member->disconnected)
		next_ns = TIL_NEVER;
	else if (member->connection == PS_CONNECTION_NONE && member->started && member->now_ns >= rejoin->dial_ns)
		member->connection = PS_CONNECTION_WANTED;
	else if (rejoin->phase == PS_REDIALING && member->now_ns < rejoin->dial_ns)
		next_ns = til_min(next_ns, rejoin->dial_ns);
	pthread_mutex_unlock(&member->lock);
	return next_ns;
}
