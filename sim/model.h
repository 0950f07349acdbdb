/** @file What the simulator's files share. */
#ifndef SIM_MODEL_H
#define SIM_MODEL_H

#include "sim.h"

#include <sys/queue.h>

#define SIM_PS_PER_NS 1000

enum event_kind {
	EVENT_POLL,
	EVENT_OUT_OF_RING,
	EVENT_AT_SWITCH,
	EVENT_AT_NODE
};

/** The first member of a node or a packet. Polls come after arrivals of the same instant, so that those batch. */
struct event {
	uint64_t at_ns;
	size_t slot; /**< Its place in the agenda, from 1; 0 when it is not in it. */
	enum event_kind kind;
};

/** The keys lie in the heap itself, as a large job has too many events for the cache. */
struct appointment {
	uint64_t at_ns, order;
	struct event *event;
};

/** A heap of events. */
struct agenda {
	struct appointment *heap;
	size_t count, capacity;
	uint64_t next_order;
};

struct packet {
	struct event event;
	struct port *port; /**< The one it came from, until the switch picks the one it goes to. */
	STAILQ_ENTRY(packet) next;
	const void *external; /**< In a transmit ring: where its payload lies. @ref data has it as it was at first. */
	uint16_t external_length;
	uint16_t length;
	uint8_t data[]; /**< Allocated exactly, so that a sanitizer sees any read past the end. */
};

struct port {
	struct sim_node *node;
	unsigned link;
	struct sim_port_options options;
	struct til_link_options link_options;
	struct port *far_end; /**< Of a point-to-point link. */
	bool up;
	uint64_t uplink_free_ps, downlink_free_ps;
	struct sim_port_stats stats;
};

struct region {
	uintptr_t start, end;
};

struct sim_node {
	struct event event;
	struct sim *sim;
	unsigned index;
	struct sim_node_options options;
	struct til_stack *stacks[TIL_MAX_LCORES];
	unsigned stack_count, next_sender;
	struct port *ports[TIL_MAX_LINKS];
	unsigned port_count;
	struct region *regions; /**< Registered memory. */
	size_t region_count;
	STAILQ_HEAD(, packet) inbox;
	sim_app_fn *app;
	void *app_context;
	uint64_t earliest_poll_ns;
	uint64_t retry_ns; /**< How long to wait when a link says that it is ready and then gives no frame. */
	uint64_t drop_mask;
	uint64_t cut_mask; /**< A bit for each node that its frames do not reach. */
	bool isolated;
	bool stopped;
};

struct sim {
	struct sim_options options;
	uint64_t now_ns;
	uint64_t random_state;
	struct agenda agenda;
	struct sim_node **nodes;
	size_t node_count, node_capacity;
	sim_filter_fn *filter;
	void *filter_context;
	uint8_t scratch[TIL_MAX_FRAME];
};

_Noreturn void sim_die(const char *format, ...) TIL_PRINTF(1, 2);
void *sim_reallocate(void *memory, size_t bytes);

/** Add @p event, or move it. */
void agenda_schedule(struct agenda *agenda, struct event *event, uint64_t at_ns);
/** Remove and return the first event, unless it is later than @p limit_ns. */
struct event *agenda_take(struct agenda *agenda, uint64_t limit_ns);

void node_poll(struct sim_node *node);
void node_destroy(struct sim_node *node);

/** Carry away @p frame, which was built in sim->scratch. */
void wire_send(struct port *port, const struct til_frame *frame);
/** These three take over @p packet. */
void wire_leave_ring(struct packet *packet);
void wire_reach_switch(struct packet *packet);
void wire_reach_node(struct packet *packet);

#endif
