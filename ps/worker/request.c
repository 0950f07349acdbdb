/* The life cycle of a request: creation, ordering on its table, completion and callbacks. */
#include "worker/state.h"

#include <stdio.h>
#include <string.h>

/* Above this, staging memory is freed rather than kept for the next request. */
#define KEPT_BUFFER_BYTES (16u << 20)

struct til_ps_request *ps_request_create(struct ps_worker *worker)
{
	struct til_ps_request *request = TAILQ_FIRST(&worker->spare_requests);

	if (request) {
		TAILQ_REMOVE(&worker->spare_requests, request, link);
	} else if ((request = calloc(1, sizeof(*request)))) {
		request->worker = worker;
		LIST_INSERT_HEAD(&worker->all_requests, request, all_link);
	} else {
		til_fail(-ENOMEM, "out of memory for a request");
		return NULL;
	}
	request->table = NULL;
	request->pushed_bytes = request->pulled_bytes = request->started_ns = 0;
	request->operation = 0;
	request->status = 0;
	request->changes_table = false;
	atomic_store_explicit(&request->ended, false, memory_order_relaxed);
	return request;
}

static void free_buffers(struct til_ps_request *request)
{
	ps_buffer_free(&request->staged);
	ps_buffer_free(&request->sorted);
	ps_buffer_free(&request->counts);
	ps_buffer_free(&request->scratch);
	ps_id_index_free(&request->index);
}

/* An estimate from the buffers that grow with the number of ids. The index's two are the same size. */
static size_t buffer_bytes(const struct til_ps_request *request)
{
	return request->staged.capacity + request->sorted.capacity + request->scratch.capacity +
	       2 * request->index.slots.capacity;
}

void ps_request_discard(struct til_ps_request *request)
{
	if (request->error_text) {
		free(request->error_text);
		request->error_text = NULL;
	}
	if (buffer_bytes(request) > KEPT_BUFFER_BYTES)
		free_buffers(request);
	TAILQ_INSERT_HEAD(&request->worker->spare_requests, request, link);
}

void ps_requests_destroy(struct ps_worker *worker)
{
	for (struct til_ps_request *request = LIST_FIRST(&worker->all_requests), *next; request; request = next) {
		next = LIST_NEXT(request, all_link);
		free_buffers(request);
		free(request->error_text);
		free(request);
	}
}

static void set_error_text(struct til_ps_request *request, const char *error_text)
{
	free(request->error_text);
	request->error_text = strdup(error_text);
}

void ps_request_note_error(struct til_ps_request *request, int error, const char *error_text)
{
	if (request->status)
		return;
	request->status = error;
	set_error_text(request, error_text);
}

/* Several shards may send the same report, so it is logged only when it changes. */
void ps_request_note_waiting(struct til_ps_request *request, const char *error_text)
{
	if (request->status || (request->error_text && !strcmp(request->error_text, error_text)))
		return;
	til_log(TIL_LOG_WARNING, "%s", error_text);
	set_error_text(request, error_text);
}

/* Whether it is on a sync or bounded-staleness table, where the order of requests matters. */
static bool is_ordered(const struct til_ps_request *request)
{
	return request->table && request->table->spec.options.consistency != TIL_PS_ASYNC;
}

static bool table_allows(const struct til_ps_request *request)
{
	return !request->table->changing && !(request->changes_table && request->table->pulling);
}

__attribute__((cold)) static void refuse_out_of_step(struct til_ps_request *request)
{
	char why[TIL_ERROR_MAX];

	snprintf(why, sizeof(why),
	         "an earlier push to table \"%s\" was given up, so its rounds are out of step; close the job",
	         request->table->spec.name);
	ps_request_note_error(request, -EPIPE, why);
}

static inline void send_subrequests(struct til_ps_request *request)
{
	if (request->kind->issue(request))
		ps_worker_report_fatal(request->worker, "%s failed: %s", request->worker->name, til_last_error());
}

/* Count an ordered request as running on its table. Returns false if it has failed instead. */
__attribute__((noinline)) static bool enter_table(struct til_ps_request *request)
{
	struct til_ps_table *table = request->table;

	request->rounds = (struct ps_pull_rounds){0};
	if (ps_is_on_sync_table(request)) {
		assert(table_allows(request));
		table->changing = request->changes_table;
		table->pulling += !request->changes_table;
	} else if (request->operation & TIL_PS_PUSH) {
		if (!table->clocked_pushes++)
			table->clocked_urgent = request->urgent;
		request->urgent = table->clocked_urgent;
	}
	if (table->out_of_step)
		refuse_out_of_step(request);
	return !table->out_of_step;
}

/* Undo enter_table(). Returns false if the request goes on instead, as a pull that has to be repeated. */
__attribute__((noinline)) static bool leave_table(struct til_ps_request *request)
{
	struct til_ps_table *table = request->table;

	if (!ps_is_on_sync_table(request)) {
		table->clocked_pushes -= request->operation & TIL_PS_PUSH;
		/* Only the replies to a newcomer's first push name a round. */
		table->pushes += request->rounds.lowest;
	} else if (request->changes_table) {
		table->changing = false;
	} else if (ps_observer_must_repeat(request)) {
		send_subrequests(request);
		return false;
	} else {
		table->pulling--;
	}
	return true;
}

static void issue(struct til_ps_request *request)
{
	request->stage = PS_ISSUED;
	if (!is_ordered(request) || enter_table(request))
		send_subrequests(request);
	if (LIST_EMPTY(&request->subrequests) && !request->worker->broken && request->stage == PS_ISSUED)
		ps_request_end(request);
}

void ps_request_admit(struct til_ps_request *request)
{
	request->worker->steps.changes_running += request->changes_table;
	if (ps_is_on_sync_table(request) && !(TAILQ_EMPTY(&request->table->waiting) && table_allows(request))) {
		request->stage = PS_WAITING_FOR_TABLE;
		TAILQ_INSERT_TAIL(&request->table->waiting, request, waiting_link);
	} else {
		issue(request);
	}
}

static void issue_waiting(struct til_ps_table *table)
{
	struct til_ps_request *next;

	while (!table->worker->failed && (next = TAILQ_FIRST(&table->waiting)) && table_allows(next)) {
		TAILQ_REMOVE(&table->waiting, next, waiting_link);
		issue(next);
	}
}

int ps_request_submit(struct til_ps_request *request, const struct til_ps_how *how, bool held)
{
	struct ps_worker *worker = request->worker;

	if (worker->failed) {
		ps_request_discard(request);
		return til_fail(-ECONNABORTED, "%s", worker->failure);
	}
	request->held = held;
	request->urgent = how->priority > 0;
	request->timeout_ns = how->timeout_ns ? til_min(how->timeout_ns, PS_MAX_WAIT_NS) : worker->options.timeout_ns;
	request->done = how->done;
	request->context = how->context;
	request->streams = request->pushed_bytes + request->pulled_bytes > PS_CHUNK_BYTES;
	worker->streaming_count += request->streams;
	worker->running_count++;
	TAILQ_INSERT_TAIL(&worker->running, request, link);
	if (!request->table || !ps_steps_hold(request))
		ps_request_admit(request);
	return 0;
}

static inline void move_to_ending(struct til_ps_request *request)
{
	assert(request->stage <= PS_ISSUED && LIST_EMPTY(&request->subrequests));
	request->stage = PS_ENDING;
	TAILQ_REMOVE(&request->worker->running, request, link);
	TAILQ_INSERT_TAIL(&request->worker->ending, request, link);
	if (request->by_deadline.link)
		ps_heap_remove(&request->by_deadline);
}

void ps_request_end(struct til_ps_request *request)
{
	if (!request->table && request->group_op) {
		ps_collective_answered(request);
		return;
	}
	if (is_ordered(request) && !leave_table(request))
		return;
	request->worker->steps.changes_running -= request->changes_table;
	move_to_ending(request);
}

void ps_request_withdraw(struct til_ps_request *request)
{
	if (request->stage == PS_ISSUED) {
		ps_request_end(request);
		return;
	}
	if (request->stage == PS_WAITING_FOR_TABLE) {
		TAILQ_REMOVE(&request->table->waiting, request, waiting_link);
		request->worker->steps.changes_running -= request->changes_table;
	} else {
		TAILQ_REMOVE(&request->worker->steps.held, request, waiting_link);
		request->table->held--;
	}
	move_to_ending(request);
}

/* To keep a clock read off the path to the wire, a request gets its start time on the loop's next pass. */
static void stamp_new_requests(struct ps_worker *worker, uint64_t now_ns)
{
	struct til_ps_request *request;

	for (request = TAILQ_LAST(&worker->running, ps_request_list); request && !request->started_ns;
	     request = TAILQ_PREV(request, ps_request_list, link)) {
		request->started_ns = now_ns;
		worker->next_deadline_ns = til_min(worker->next_deadline_ns, ps_deadline_of(request));
	}
}

static void retire(struct til_ps_request *request)
{
	struct ps_worker *worker = request->worker;

	assert(worker->running_count);
	worker->running_count--;
	if (request->held) {
		atomic_store_explicit(&request->ended, true, memory_order_release);
		return;
	}
	if (request->status && !request->done && !worker->unreported_status) {
		worker->unreported_status = request->status;
		snprintf(worker->unreported_text, sizeof(worker->unreported_text), "%s",
		         request->error_text ? request->error_text : "");
		til_log(TIL_LOG_WARNING, "a request that nobody waits for failed: %s", worker->unreported_text);
	}
	ps_request_discard(request);
}

static void complete(struct til_ps_request *request, uint64_t now_ns)
{
	struct ps_worker *worker = request->worker;

	TAILQ_REMOVE(&worker->ending, request, link);
	worker->streaming_count -= request->streams;
	if (request->kind->end)
		request->kind->end(request);
	if (!request->status) {
		til_histogram_record(&worker->stats.latency, request->started_ns ? now_ns - request->started_ns : 0);
		til_counter_add(&worker->stats.pushed_bytes, request->pushed_bytes);
		til_counter_add(&worker->stats.pulled_bytes, request->pulled_bytes);
	}
	if (ps_is_on_sync_table(request))
		issue_waiting(request->table);
	if (request->done) {
		request->stage = PS_CALLING_BACK;
		TAILQ_INSERT_TAIL(&worker->callbacks, request, link);
	} else {
		retire(request);
	}
}

unsigned ps_requests_work(struct ps_worker *worker, uint64_t now_ns)
{
	unsigned ended = 0;

	worker->now_ns = now_ns;
	stamp_new_requests(worker, now_ns);
	if (now_ns >= worker->next_deadline_ns)
		ps_check_deadlines(worker, now_ns);
	for (; !TAILQ_EMPTY(&worker->ending); ended++)
		complete(TAILQ_FIRST(&worker->ending), now_ns);
	if (worker->steps.to_report)
		ps_steps_report(worker, now_ns);
	return ended;
}

bool ps_request_has_ended(const struct til_ps_request *request)
{
	return atomic_load_explicit(&request->ended, memory_order_acquire);
}

static int report_status(const struct til_ps_request *request)
{
	if (!request->status)
		return 0;
	return til_fail(request->status, "%s", request->error_text ? request->error_text : strerror(-request->status));
}

int ps_request_collect(struct til_ps_request *request)
{
	int status = report_status(request);

	ps_request_discard(request);
	return status;
}

bool ps_worker_gather_callbacks(struct ps_worker *worker)
{
	struct til_ps_request *request;

	while ((request = TAILQ_FIRST(&worker->callbacks_run))) {
		TAILQ_REMOVE(&worker->callbacks_run, request, link);
		retire(request);
	}
	TAILQ_CONCAT(&worker->callbacks_taken, &worker->callbacks, link);
	return !TAILQ_EMPTY(&worker->callbacks_taken);
}

/* Returns early after a request that has a waiter, so that later callbacks do not delay that waiter. */
void ps_worker_run_callbacks(struct ps_worker *worker)
{
	struct til_ps_request *request;

	while ((request = TAILQ_FIRST(&worker->callbacks_taken))) {
		TAILQ_REMOVE(&worker->callbacks_taken, request, link);
		request->done(request->context, report_status(request));
		TAILQ_INSERT_TAIL(&worker->callbacks_run, request, link);
		if (request->held)
			break;
	}
}
