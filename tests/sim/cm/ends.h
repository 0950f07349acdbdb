/* A client and a server on a simulated switch, which record what the connection manager tells them. */
#ifndef TESTS_SIM_CM_ENDS_H
#define TESTS_SIM_CM_ENDS_H

#include "cm/cm.h"
#include "sim.h"

#include <criterion/criterion.h>
#include <stdio.h>

enum {
	SERVICE = 7001,
	EVENT_TYPES = TIL_CM_CONNECT_RESPONSE + 1
};

#define expect_to_say(text, words) cr_expect(strstr(text, words), "\"%s\" lacks \"%s\"", text, words)

struct end {
	struct sim_node *node;
	struct til_stack *stack;
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_qp *qp;
	struct til_cm_id *id;
	struct til_cm_options options;

	bool hesitates;     /* Leaves requests unanswered. */
	bool sends_at_once; /* Posts a SEND as soon as it may. */
	unsigned events[EVENT_TYPES];
	unsigned messages;
	struct til_cm_event last; /* Its pointers lead to the next two. */
	uint8_t private_data[TIL_CM_ACCEPT_DATA_MAX];
	char diagnosis[TIL_ERROR_MAX];
};

extern struct sim *sim;
extern struct end client, server;

struct scene {
	struct sim_options sim;
	struct sim_node_options client, server;
};

/* Ends any earlier scene. The server listens on SERVICE. */
void set_scene(struct scene scene);
void end_scene(void);

/* The handler of every id, with its end as the context. */
til_cm_handler_fn record_event;
void make_qp(struct end *end);
void start_connecting(void);
/* Run until @end has had an event of @type, for a minute at most. */
void await_event(struct end *end, enum til_cm_event_type type);
void connect_ends(void);
void accept_request(void);
/* Destroy the id and the queue pair, and forget the events. */
void hang_up(struct end *end);
void post_send(struct end *end, uint32_t length);
uint64_t counter(const struct end *end, const char *name);
struct til_qp_attributes agreed(const struct end *end);
/* The message in a frame, or NULL. After changing it, call reseal(). */
struct cm_mad *mad_in(const struct sim_frame *frame);
void reseal(struct sim_frame *frame);

#endif
