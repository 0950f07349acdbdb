/* The calls that wait: each begins a request, and sleeps until the control thread has its reply. */
#include "cluster/member/driver.h"

#include <errno.h>

#define INTERRUPT_POLL_NS (50 * PS_MILLISECOND)
#define FIND_AGAIN_NS (20 * PS_MILLISECOND)
#define EXIT_NOTICE_NS (500 * PS_MILLISECOND)
#define WAITING_EVENT_NS (20 * PS_MILLISECOND)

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
	return ps_calling_back == member && pthread_equal(pthread_self(), member->driver->control_thread);
}

int ps_member_wait(struct ps_member *member, const bool *done, uint64_t deadline_ns)
{
	uint64_t poll_ns = member->options.interrupted ? deadline_after(INTERRUPT_POLL_NS) : TIL_NEVER;

	while (!*done) {
		int status = ps_member_outlook(member);

		if (status != -EINPROGRESS)
			return status;
		if (is_control_thread(member))
			return til_fail(-EDEADLK,
			                "a mail handler cannot wait for the job, as its thread reads the answer");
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

	return status ? status : ps_request_result(request);
}

static int finish(struct ps_member *member, struct ps_control_request *request)
{
	pthread_mutex_lock(&member->lock);
	int status = await_answer(member, request, request->message.type == PS_BARRIER);

	ps_request_end_locked(member, request);
	pthread_mutex_unlock(&member->lock);
	if (status)
		ps_bytes_free(&request->body);
	return status;
}

/* Unlike other waits it never calls `interrupted`, because the application may be partly destroyed by now. */
void ps_member_announce_exit(struct ps_member *member, int status)
{
	uint64_t deadline_ns = deadline_after(EXIT_NOTICE_NS);
	struct timespec until = ps_timespec(deadline_ns);
	struct ps_control_request request;

	/* exit() may come from a signal handler, on a thread that holds the lock. */
	if (pthread_mutex_clocklock(&member->lock, CLOCK_MONOTONIC, &until))
		return;
	ps_request_begin_locked(member, &request, (struct ps_message){.type = PS_EXITING, .status = status});
	while (member->driver->scheduler_thread && !request.answered && !member->failure &&
	       til_clock_ns() < deadline_ns)
		sleep_until(member, deadline_ns);
	ps_request_end_locked(member, &request);
	pthread_mutex_unlock(&member->lock);
}

int ps_member_leave(struct ps_member *member)
{
	struct ps_control_request request;

	ps_member_begin_leave(member, &request);
	return finish(member, &request);
}

int ps_member_await_end(struct ps_member *member, uint64_t wait_ns)
{
	pthread_mutex_lock(&member->lock);
	int status = ps_member_wait(member, &member->ended, deadline_after(wait_ns));

	pthread_mutex_unlock(&member->lock);
	return status;
}

int ps_member_open_table(struct ps_member *member, const struct ps_table_spec *spec, uint32_t *id)
{
	struct ps_control_request request;

	ps_member_begin_open_table(member, &request, spec);
	int status = finish(member, &request);

	*id = (uint32_t)request.number;
	return status;
}

int ps_member_drop_table(struct ps_member *member, uint32_t id)
{
	struct ps_control_request request;

	ps_member_begin_drop_table(member, &request, id);
	return finish(member, &request);
}

static int find_once(struct ps_member *member, const char *name, struct ps_served_table *table)
{
	struct ps_control_request request;

	ps_member_begin_find_table(member, &request, name);
	int status = finish(member, &request);

	return status ? status : ps_member_found_table(&request, table);
}

/* A reader asks again and again, so that the scheduler need keep nothing for it. */
int ps_member_find_table(struct ps_member *member, const char *name, uint64_t wait_ns, struct ps_served_table *table)
{
	uint64_t began_ns = til_clock_ns(), timeout_ns = til_max(wait_ns, member->plan.config.timeout_ns);
	int status;

	while ((status = find_once(member, name, table)) == -EAGAIN || status == -ENOENT) {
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
	return status;
}

int ps_member_barrier(struct ps_member *member, unsigned roles, unsigned calls, uint64_t timeout_ns)
{
	struct ps_control_request request;

	ps_member_begin_barrier(member, &request, roles, calls, timeout_ns);
	return finish(member, &request);
}

int ps_member_checkpoint_wait(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	int status = member->checkpoint.is_listed ? await_answer(member, &member->checkpoint, true)
	                                          : til_fail(-EINVAL, "this process has not asked for a checkpoint");

	pthread_mutex_unlock(&member->lock);
	return status;
}

int ps_member_checkpoint_together(struct ps_member *member)
{
	struct ps_control_request request;

	ps_member_begin_checkpoint_together(member, &request);
	return finish(member, &request);
}

int ps_member_fetch_state(struct ps_member *member, void **state, size_t *bytes, int *owner)
{
	struct ps_control_request request;

	ps_member_begin_fetch_state(member, &request);
	int status = finish(member, &request);

	if (request.body.broken) {
		status = til_fail(-ENOMEM, "no memory for this worker's restored state");
		ps_bytes_free(&request.body);
	}
	*state = request.body.data;
	*bytes = request.body.end;
	*owner = (int)request.number;
	return status;
}

int ps_member_saved_seed(struct ps_member *member, const char *table, uint64_t *seed)
{
	struct ps_control_request request;

	ps_member_begin_saved_seed(member, &request, table);
	int status = finish(member, &request);

	if (status > 0)
		*seed = request.number;
	return status;
}
