/* Opening the engine, and deciding who drives it: the program's own calls, or the progress thread. */
#include "layer.h"

#include <tillite/stack.h>

enum {
	/* A pass sends until the link is full or this many frames have left, which bounds the time in one call. */
	FRAMES_PER_PASS = 32,
	/* For this long after it used a completion channel, a program is expected to block on it again. */
	EVENT_DRIVEN_NS = 1000000,
	/* At exit, frames that wait for a link, or for room at a slow peer, are given up after this long. */
	EXIT_FLUSH_NS = 1000000000,
};

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static struct til_ibv_endpoint *_Atomic current;
static _Thread_local bool is_opening;
/* A signal handler may call exit() while its thread holds the lock. */
static _Thread_local bool holds_lock __attribute__((tls_model("initial-exec")));

bool endpoint_is_opening(void)
{
	return is_opening;
}

void til_ibv_lock(struct til_ibv_endpoint *endpoint)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	holds_lock = true;
	til_progress_lock(endpoint->progress);
	endpoint->cancel_state = cancel_state;
}

static void unlock(struct til_ibv_endpoint *endpoint)
{
	int cancel_state = endpoint->cancel_state;

	til_progress_unlock(endpoint->progress);
	holds_lock = false;
	pthread_setcancelstate(cancel_state, NULL);
}

static unsigned endpoint_pass(struct til_ibv_endpoint *endpoint)
{
	unsigned received = til_lcore_receive(endpoint->lcore), sent = 0, burst;

	do {
		burst = til_lcore_transmit(endpoint->lcore);
		sent += burst;
	} while (burst && sent < FRAMES_PER_PASS && til_stack_links_ready(endpoint->stack));
	return received + sent;
}

/* Standby spares a polling program the thread's competition, but would delay the events of one that blocks. */
unsigned endpoint_poll(struct til_ibv_endpoint *endpoint)
{
	if (endpoint->armed_cqs || til_lcore_now(endpoint->lcore) < endpoint->armed_ns + EVENT_DRIVEN_NS)
		return endpoint_pass(endpoint);
	return til_progress_poll(endpoint->progress);
}

void endpoint_count_armed(struct til_ibv_endpoint *endpoint, bool armed)
{
	endpoint->armed_cqs += armed ? 1 : -1;
	endpoint->armed_ns = til_lcore_now(endpoint->lcore);
	if (armed && til_progress_is_unattended(endpoint->progress))
		til_progress_hand_off(endpoint->progress, TIL_HANDOFF_URGENT);
}

void endpoint_leave(struct til_ibv_endpoint *endpoint)
{
	if (til_stack_links_ready(endpoint->stack)) {
		bool on_standby = til_progress_is_unattended(endpoint->progress);

		til_progress_hand_off(endpoint->progress, on_standby ? TIL_HANDOFF_STREAM : TIL_HANDOFF_LAZY);
	} else if (til_stack_next_deadline(endpoint->stack) < endpoint->thread_wakes_ns) {
		endpoint->thread_wakes_ns = 0;
		til_progress_hand_off(endpoint->progress, TIL_HANDOFF_LAZY);
	}
	unlock(endpoint);
}

void til_ibv_unlock(struct til_ibv_endpoint *endpoint)
{
	endpoint_pass(endpoint);
	endpoint_leave(endpoint);
}

static unsigned poll_once(void *context, uint64_t *now_ns)
{
	struct til_ibv_endpoint *endpoint = context;
	unsigned work = endpoint_pass(endpoint);

	*now_ns = til_lcore_now(endpoint->lcore);
	return work;
}

/* Only the progress thread asks, just before it idles. */
static uint64_t next_deadline(void *context)
{
	struct til_ibv_endpoint *endpoint = context;

	return endpoint->thread_wakes_ns = til_stack_next_deadline(endpoint->stack);
}

static bool is_streaming(void *context)
{
	return til_stack_links_ready(((struct til_ibv_endpoint *)context)->stack);
}

/* The child gets the stack in a consistent state, so that it can still destroy the objects that it inherits. */
static void before_fork(void)
{
	pthread_mutex_lock(&open_lock);
	if (current)
		til_ibv_lock(current);
}

static void after_fork_in_parent(void)
{
	if (current)
		unlock(current);
	pthread_mutex_unlock(&open_lock);
}

static void after_fork_in_child(void)
{
	after_fork_in_parent();
	current = NULL;
}

/* A card has acknowledged all that it delivered, so a peer must not be left waiting for a delayed ACK. */
__attribute__((destructor)) static void flush_at_exit(void)
{
	struct til_ibv_endpoint *endpoint = current;
	uint64_t end_ns = til_clock_ns() + EXIT_FLUSH_NS;

	if (!endpoint || holds_lock)
		return;
	til_ibv_lock(endpoint);
	if (endpoint->at_exit)
		endpoint->at_exit(endpoint);
	til_stack_flush_acks(endpoint->stack);
	do
		endpoint_pass(endpoint);
	while ((til_stack_links_ready(endpoint->stack) || til_stack_holds_datagrams(endpoint->stack)) &&
	       til_lcore_now(endpoint->lcore) < end_ns);
	unlock(endpoint);
}

static int start(struct til_ibv_endpoint *endpoint)
{
	struct til_engine_options engine = {.size = sizeof(engine), .shares_address = true};
	int status = til_engine_open(&engine, &endpoint->engine);

	if (status)
		return status;
	endpoint->lcore = til_engine_lcore(endpoint->engine, 0);
	endpoint->stack = til_lcore_stack(endpoint->lcore);

	struct til_progress_options progress = {
	        .size = sizeof(progress),
	        .lcore = endpoint->lcore,
	        .context = endpoint,
	        .poll = poll_once,
	        .next_deadline = next_deadline,
	        .is_streaming = is_streaming,
	};

	status = til_progress_start(&progress, &endpoint->progress);
	if (status)
		til_engine_close(endpoint->engine);
	return status;
}

static int open_endpoint(void)
{
	static bool watches_forks;
	struct til_ibv_endpoint *endpoint = calloc(1, sizeof(*endpoint));
	int status = endpoint ? start(endpoint) : til_fail(-ENOMEM, "out of memory");

	if (status) {
		til_log(TIL_LOG_ERROR, "tillite0 cannot start: %s", til_last_error());
		free(endpoint);
		return status;
	}
	if (!watches_forks)
		pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
	watches_forks = true;
	current = endpoint;
	return 0;
}

struct til_ibv_endpoint *til_ibv_endpoint(void)
{
	int status = 0, cancel_state;

	if (current)
		return current;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&open_lock);
	is_opening = true;
	if (!current)
		status = open_endpoint();
	is_opening = false;
	pthread_mutex_unlock(&open_lock);
	pthread_setcancelstate(cancel_state, NULL);
	return status ? refuse(-status) : current;
}
