/*
 * The requests that a member makes of the scheduler. They wait with no deadline of their own: the scheduler times
 * each one out, and missed heartbeats end the wait if the scheduler is lost.
 */
#include "cluster/member/internal.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

#define INTERRUPT_POLL_NS (50 * PS_MILLISECOND)
#define FIND_AGAIN_NS (20 * PS_MILLISECOND)
#define CAUSE_WAIT_NS (1000 * PS_MILLISECOND)
#define EXIT_NOTICE_NS (500 * PS_MILLISECOND)
#define WAITING_EVENT_NS (20 * PS_MILLISECOND)

_Thread_local const struct ps_member *ps_calling_back;

static uint64_t deadline_after(uint64_t wait_ns)
{
	return ps_after(til_clock_ns(), wait_ns);
}

static void sleep_until(struct ps_member *member, uint64_t until_ns)
{
	struct timespec until = ps_timespec(until_ns);

	if (until_ns == TIL_NEVER)
		pthread_cond_wait(&member->changed, &member->lock);
	else
		pthread_cond_clockwait(&member->changed, &member->lock, CLOCK_MONOTONIC, &until);
}

bool ps_member_is_interrupted(const struct ps_member *member)
{
	bool interrupted = false;

	if (member->options.interrupted)
		PS_CALL_BACK(member, interrupted = member->options.interrupted(member->options.interrupted_context));
	return interrupted;
}

static bool is_interrupted(struct ps_member *member)
{
	pthread_mutex_unlock(&member->lock);
	bool interrupted = ps_member_is_interrupted(member);

	pthread_mutex_lock(&member->lock);
	return interrupted;
}

static bool is_control_thread(const struct ps_member *member)
{
	return ps_calling_back == member && pthread_equal(pthread_self(), member->control_thread);
}

int ps_member_wait(struct ps_member *member, const bool *done, uint64_t deadline_ns)
{
	uint64_t poll_ns = member->options.interrupted ? deadline_after(INTERRUPT_POLL_NS) : TIL_NEVER;

	while (!*done) {
		if (member->failure_is_final || (member->failure && member->disconnected))
			return til_fail(-ECONNABORTED, "%s", member->why);
		if (is_control_thread(member))
			return til_fail(-EDEADLK,
			                "a mail handler cannot wait for the job, as its thread reads the answer");
		if (member->disconnected && member->ended)
			return til_fail(-EPIPE, "the job has ended");
		if (til_clock_ns() >= poll_ns) {
			if (is_interrupted(member))
				return til_fail(-EINTR, "interrupted");
			poll_ns = deadline_after(INTERRUPT_POLL_NS);
		} else if (til_clock_ns() >= deadline_ns) {
			return til_fail(-EAGAIN, "the job is still running");
		} else {
			sleep_until(member, til_min(poll_ns, deadline_ns));
		}
	}
	return 0;
}

static void send_request(struct ps_member *member, struct ps_control_request *request, struct ps_message message)
{
	if (!++member->last_request)
		member->last_request++;
	request->id = message.id = member->last_request;
	request->answered = false;
	ps_control_send_locked(member, &message);
}

/* What this thread waits for may itself be waiting for a checkpoint, which needs this worker's state. */
static int wait_offering_state(struct ps_member *member, const struct ps_control_request *request)
{
	int status;

	while ((status = ps_member_wait(member, &request->answered, deadline_after(WAITING_EVENT_NS))) == -EAGAIN) {
		if (is_interrupted(member))
			return til_fail(-EINTR, "interrupted");
		pthread_mutex_unlock(&member->lock);
		status = member->events.waiting(member->events.context, request == &member->checkpoint);
		pthread_mutex_lock(&member->lock);
		if (status)
			break;
	}
	return status;
}

static int await_answer(struct ps_member *member, const struct ps_control_request *request, bool is_between_steps)
{
	int status = is_between_steps && member->has_sent_state ? wait_offering_state(member, request)
	                                                        : ps_member_wait(member, &request->answered, TIL_NEVER);

	if (status)
		return status;
	return request->status < 0 ? til_fail(request->status, "%s", request->why) : request->status;
}

static int ask_for_body(struct ps_member *member, struct ps_message message, uint64_t *number, struct ps_bytes *body)
{
	struct ps_control_request request = {.body = body};

	pthread_mutex_lock(&member->lock);
	LIST_INSERT_HEAD(&member->requests, &request, link);
	send_request(member, &request, message);
	int status = await_answer(member, &request, message.type == PS_BARRIER);

	if (!request.answered && message.type == PS_BARRIER)
		ps_control_send_locked(member, &(struct ps_message){.type = PS_WITHDRAW, .id = request.id});
	LIST_REMOVE(&request, link);
	pthread_mutex_unlock(&member->lock);
	if (number)
		*number = request.number;
	return status;
}

static int ask(struct ps_member *member, struct ps_message message, uint64_t *number)
{
	return ask_for_body(member, message, number, NULL);
}

/* Unlike other waits it never calls `interrupted`, because the application may be partly destroyed by now. */
void ps_member_announce_exit(struct ps_member *member, int status)
{
	uint64_t deadline_ns = deadline_after(EXIT_NOTICE_NS);
	struct timespec until = ps_timespec(deadline_ns);
	struct ps_control_request request = {0};

	/* exit() may come from a signal handler, on a thread that holds the lock. */
	if (pthread_mutex_clocklock(&member->lock, CLOCK_MONOTONIC, &until))
		return;
	LIST_INSERT_HEAD(&member->requests, &request, link);
	send_request(member, &request, (struct ps_message){.type = PS_EXITING, .status = status});
	while (member->scheduler_thread && !request.answered && !member->failure && til_clock_ns() < deadline_ns)
		sleep_until(member, deadline_ns);
	LIST_REMOVE(&request, link);
	pthread_mutex_unlock(&member->lock);
}

int ps_member_leave(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	bool first = member->welcome.membership.worker_rank >= 0 && !member->left;

	member->left = true;
	pthread_mutex_unlock(&member->lock);
	return first ? ask(member, (struct ps_message){.type = PS_LEAVE}, NULL) : ps_member_status(member);
}

int ps_member_await_end(struct ps_member *member, uint64_t wait_ns)
{
	pthread_mutex_lock(&member->lock);
	int status = ps_member_wait(member, &member->ended, deadline_after(wait_ns));

	pthread_mutex_unlock(&member->lock);
	return status;
}

void ps_member_fail(struct ps_member *member, const char *why, bool aborts)
{
	pthread_mutex_lock(&member->lock);
	if (!member->failure) {
		snprintf(member->why, sizeof(member->why), "%s", why);
		member->failure = -ECONNABORTED;
		member->cause_deadline_ns = deadline_after(CAUSE_WAIT_NS);
		ps_control_send_locked(member, &(struct ps_message){.type = PS_FAIL,
		                                                    .status = aborts,
		                                                    .body = member->why,
		                                                    .bytes = strlen(member->why)});
		eventfd_write(member->wake_fd, 1);
	}
	pthread_mutex_unlock(&member->lock);
}

void ps_member_drop_worker(struct ps_member *member, uint32_t rank, const char *why)
{
	ps_control_send(member, &(struct ps_message){.type = PS_DROP, .rank = rank, .body = why, .bytes = strlen(why)});
}

void ps_member_report_shard(struct ps_member *member, uint32_t shard, uint32_t epoch, enum ps_shard_report report,
                            const char *why)
{
	ps_control_send(member, &(struct ps_message){.type = PS_SHARD_REPORT,
	                                             .status = (int32_t)report,
	                                             .rank = shard,
	                                             .number = epoch,
	                                             .body = why,
	                                             .bytes = why ? strlen(why) : 0});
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

static bool is_node(const struct ps_member *member, enum til_ps_role role, int rank)
{
	const struct ps_membership *info = &member->welcome.membership;
	uint32_t count = role == TIL_PS_WORKER   ? info->worker_capacity
	                 : role == TIL_PS_SERVER ? info->server_count
	                                         : role == TIL_PS_SCHEDULER;

	return rank >= 0 && (uint32_t)rank < count;
}

bool ps_member_is_present(struct ps_member *member, enum til_ps_role role, int rank)
{
	if (!is_node(member, role, rank))
		return false;
	pthread_mutex_lock(&member->lock);
	bool present = role == TIL_PS_WORKER   ? member->workers_present[rank]
	               : role == TIL_PS_SERVER ? member->servers_present[rank]
	                                       : !member->disconnected;

	pthread_mutex_unlock(&member->lock);
	return present;
}

int ps_member_open_table(struct ps_member *member, const struct ps_table_spec *spec, uint32_t *id)
{
	struct ps_table_spec copy = *spec;
	struct ps_bytes body = {0};
	uint64_t number = 0;

	ps_code_spec(&(struct ps_codec){.out = &body}, &copy);
	int status = body.broken ? til_fail(-ENOMEM, "no memory to open table \"%s\"", spec->name)
	                         : ask(member,
	                               (struct ps_message){.type = PS_OPEN_TABLE, .body = body.data, .bytes = body.end},
	                               &number);

	ps_bytes_free(&body);
	if (status >= 0 && number >= PS_MAX_TABLES)
		return til_fail(-EPROTO, "the scheduler gave table \"%s\" an impossible id", spec->name);
	*id = (uint32_t)number;
	return status;
}

int ps_member_drop_table(struct ps_member *member, uint32_t id)
{
	return ask(member, (struct ps_message){.type = PS_ASK_TO_DROP_TABLE, .number = id}, NULL);
}

static int ask_for_spec(struct ps_member *member, struct ps_message message, uint64_t *id, struct ps_table_spec *spec)
{
	struct ps_bytes body = {0};
	int status = ask_for_body(member, message, id, &body);

	if (!status && (!ps_code_spec(&(struct ps_codec){.next = body.data, .left = body.end}, spec) ||
	                *id >= PS_MAX_TABLES || ps_spec_check(spec)))
		status = til_fail(-EPROTO, "the scheduler's table definition is malformed");
	ps_bytes_free(&body);
	return status;
}

/* A reader asks again and again, so that the scheduler need keep nothing for it. */
int ps_member_find_table(struct ps_member *member, const char *name, uint64_t wait_ns, struct ps_served_table *table)
{
	struct ps_message message = {.type = PS_FIND_TABLE, .body = name, .bytes = strlen(name)};
	uint64_t began_ns = til_clock_ns(), id = 0, timeout_ns = til_max(wait_ns, member->plan.config.timeout_ns);
	int status;

	while ((status = ask_for_spec(member, message, &id, &table->spec)) == -EAGAIN || status == -ENOENT) {
		if (status == -ENOENT && til_clock_ns() - began_ns >= wait_ns)
			return status;
		if (status == -EAGAIN && til_clock_ns() - began_ns >= timeout_ns)
			return til_fail(-ETIMEDOUT, "timed out after %g s: %s; the `timeout` setting allows more",
			                ps_seconds(timeout_ns), til_last_error());
		pthread_mutex_lock(&member->lock);
		status = ps_member_wait(member, &(bool){false}, deadline_after(FIND_AGAIN_NS));
		if (status == -EAGAIN && is_interrupted(member))
			status = til_fail(-EINTR, "interrupted");
		pthread_mutex_unlock(&member->lock);
		if (status != -EAGAIN)
			return status;
	}
	table->id = (uint32_t)id;
	return status;
}

int ps_member_barrier(struct ps_member *member, unsigned roles, unsigned calls, uint64_t timeout_ns)
{
	if (!roles || roles > PS_ALL_ROLES)
		return til_fail(-EINVAL, "%#x is not a set of roles", roles);
	return ask(member,
	           (struct ps_message){.type = PS_BARRIER,
	                               .role = roles,
	                               .rank = calls,
	                               .number = timeout_ns ? timeout_ns : member->plan.config.timeout_ns},
	           NULL);
}

void ps_member_on_mail(struct ps_member *member, til_ps_mail_fn *handler, void *context)
{
	struct ps_message message;

	pthread_mutex_lock(&member->mail_lock);
	struct ps_bytes early = member->early_mail;

	member->mail_handler = handler;
	member->mail_context = context;
	member->early_mail = (struct ps_bytes){0};
	/* The handler is read anew for each message, because it may replace itself. */
	while (ps_message_peek(&early, PS_MAX_MAIL, &message) > 0) {
		if (member->mail_handler)
			PS_CALL_BACK(member, member->mail_handler(member->mail_context, message.body, message.bytes));
		else
			ps_message_put(&member->early_mail, &message);
		ps_bytes_consume(&early, PS_HEADER_BYTES + message.bytes);
	}
	pthread_mutex_unlock(&member->mail_lock);
	ps_bytes_free(&early);
}

int ps_member_mail(struct ps_member *member, enum til_ps_role role, int rank, const void *data, size_t bytes)
{
	if (!is_node(member, role, rank))
		return til_fail(-EINVAL, "the job has no node of role %d and rank %d", role, rank);
	if (bytes > PS_MAX_MAIL)
		return til_fail(-EMSGSIZE, "mail of %zu bytes is over the limit of 1 GiB; use a call or a table",
		                bytes);
	ps_control_send(member,
	                &(struct ps_message){
	                        .type = PS_MAIL, .role = role, .rank = (uint32_t)rank, .body = data, .bytes = bytes});
	return ps_member_status(member);
}

int ps_member_checkpoint_begin(struct ps_member *member)
{
	if (!*member->welcome.checkpoint_dir)
		return til_fail(-EINVAL, "the job has no place for checkpoints; set `checkpoint-dir`");
	pthread_mutex_lock(&member->lock);
	send_request(member, &member->checkpoint, (struct ps_message){.type = PS_CHECKPOINT});
	pthread_mutex_unlock(&member->lock);
	return ps_member_status(member);
}

int ps_member_checkpoint_wait(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	int status = member->checkpoint.id ? await_answer(member, &member->checkpoint, true)
	                                   : til_fail(-EINVAL, "this process has not asked for a checkpoint");

	pthread_mutex_unlock(&member->lock);
	return status;
}

int ps_member_checkpoint_together(struct ps_member *member)
{
	struct ps_message message = {
	        .type = PS_BARRIER, .status = 1, .role = TIL_PS_WORKER, .number = member->plan.config.timeout_ns};

	return ask(member, message, NULL);
}

const struct ps_checkpoint_stats *ps_member_checkpoint_stats(const struct ps_member *member)
{
	return member->scheduler_thread && *member->welcome.checkpoint_dir
	               ? ps_scheduler_thread_checkpoint_stats(member->scheduler_thread)
	               : NULL;
}

const uint64_t *ps_member_skipped_checkpoints(const struct ps_member *member)
{
	return member->scheduler_thread ? &ps_scheduler_thread_checkpoint_stats(member->scheduler_thread)->failed
	                                : NULL;
}

void ps_member_checkpoint_held(struct ps_member *member, uint32_t order, uint64_t step, const struct ps_round *rounds,
                               size_t count)
{
	ps_control_send(member, &(struct ps_message){.type = PS_HELD,
	                                             .id = order,
	                                             .number = step,
	                                             .body = rounds,
	                                             .bytes = count * sizeof(*rounds)});
}

void ps_member_checkpoint_reached(struct ps_member *member, uint32_t order, uint64_t step, bool changed,
                                  const void *position, size_t bytes)
{
	assert(bytes <= TIL_PS_POSITION_MAX);
	ps_control_send(member, &(struct ps_message){.type = PS_REACHED,
	                                             .id = order,
	                                             .status = changed,
	                                             .number = step,
	                                             .body = position,
	                                             .bytes = bytes});
}

void ps_member_send_state(struct ps_member *member, const void *state, size_t bytes)
{
	member->has_sent_state = true;
	ps_control_send(member, &(struct ps_message){.type = PS_STATE, .body = state, .bytes = bytes});
}

void ps_member_commit_state(struct ps_member *member, uint64_t step, bool is_idle, const void *position, size_t bytes)
{
	ps_control_send(
	        member,
	        &(struct ps_message){
	                .type = PS_STATE_STEP, .status = is_idle, .number = step, .body = position, .bytes = bytes});
}

int ps_member_fetch_state(struct ps_member *member, void **state, size_t *bytes, int *owner)
{
	struct ps_bytes body = {0};
	uint64_t rank = 0;
	int status = ask_for_body(member, (struct ps_message){.type = PS_GET_STATE}, &rank, &body);

	if (!status && body.broken)
		status = til_fail(-ENOMEM, "no memory for this worker's restored state");
	if (status)
		ps_bytes_free(&body);
	*state = body.data;
	*bytes = body.end;
	*owner = (int)rank;
	return status;
}

int ps_member_saved_seed(struct ps_member *member, const char *table, uint64_t *seed)
{
	uint64_t number = 0;
	int status =
	        ask(member,
	            (struct ps_message){.type = PS_GET_SEED, .body = table, .bytes = strnlen(table, TIL_PS_NAME_MAX)},
	            &number);

	if (status > 0)
		*seed = number;
	return status;
}
