#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void sim_die(const char *format, ...)
{
	char why[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	fprintf(stderr, "simulator: %s\n", why);
	abort();
}

void *sim_reallocate(void *memory, size_t bytes)
{
	void *moved = realloc(memory, bytes);

	if (!moved)
		sim_die("out of memory");
	return moved;
}

struct sim *sim_create(const struct sim_options *options)
{
	struct sim *sim = sim_reallocate(NULL, sizeof(*sim));

	/* A real clock never reads zero. */
	*sim = (struct sim){.now_ns = SIM_S};
	if (options)
		sim->options = *options;
	sim->random_state = sim->options.seed;
	return sim;
}

void sim_destroy(struct sim *sim)
{
	for (size_t slot = 1; slot <= sim->agenda.count; slot++) {
		if (sim->agenda.heap[slot].event->kind != EVENT_POLL)
			free(sim->agenda.heap[slot].event);
	}
	for (size_t i = 0; i < sim->node_count; i++)
		node_destroy(sim->nodes[i]);
	free(sim->agenda.heap);
	free(sim->nodes);
	free(sim);
}

uint64_t sim_now(const struct sim *sim)
{
	return sim->now_ns;
}

/* SplitMix64 */
uint64_t sim_random(struct sim *sim)
{
	uint64_t z = sim->random_state += UINT64_C(0x9e3779b97f4a7c15);

	z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
	z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
	return z ^ (z >> 31);
}

/** Handle events up to and including the next poll. @return false if there is none by @p limit_ns. */
static bool run_to_next_poll(struct sim *sim, uint64_t limit_ns)
{
	struct event *event;

	while ((event = agenda_take(&sim->agenda, limit_ns))) {
		sim->now_ns = event->at_ns;
		switch (event->kind) {
		case EVENT_OUT_OF_RING:
			wire_leave_ring((struct packet *)event);
			break;
		case EVENT_AT_SWITCH:
			wire_reach_switch((struct packet *)event);
			break;
		case EVENT_AT_NODE:
			wire_reach_node((struct packet *)event);
			break;
		case EVENT_POLL:
			node_poll((struct sim_node *)event);
			return true;
		}
	}
	return false;
}

/* A stack starts timers from the last time that it was told, so an idle one must hear it before it gets work. */
static void tell_everyone_the_time(struct sim *sim)
{
	for (size_t i = 0; i < sim->node_count; i++) {
		struct sim_node *node = sim->nodes[i];

		if (node->stopped || node->earliest_poll_ns > sim->now_ns || !STAILQ_EMPTY(&node->inbox))
			continue;
		for (unsigned lcore = 0; lcore < node->stack_count; lcore++)
			til_stack_advance(node->stacks[lcore], sim->now_ns);
	}
}

bool sim_run_until(struct sim *sim, sim_predicate_fn *done, void *context, uint64_t limit_ns)
{
	uint64_t end_ns = limit_ns < TIL_NEVER - sim->now_ns ? sim->now_ns + limit_ns : TIL_NEVER;
	bool came_true = done && done(context);

	for (size_t i = 0; i < sim->node_count; i++)
		sim_wake(sim->nodes[i]);
	while (!came_true && run_to_next_poll(sim, end_ns))
		came_true = done && done(context);
	if (!came_true && end_ns != TIL_NEVER)
		sim->now_ns = end_ns;
	tell_everyone_the_time(sim);
	return came_true;
}

void sim_run_for(struct sim *sim, uint64_t duration_ns)
{
	sim_run_until(sim, NULL, NULL, duration_ns);
}

struct completion_wait {
	struct til_cq *cq;
	struct til_wc *wc;
};

static bool completion_came(void *context)
{
	struct completion_wait *wait = context;

	return til_cq_poll(wait->cq, wait->wc, 1) == 1;
}

bool sim_run_until_completion(struct sim *sim, struct til_cq *cq, struct til_wc *wc, uint64_t limit_ns)
{
	return sim_run_until(sim, completion_came, &(struct completion_wait){cq, wc}, limit_ns);
}
