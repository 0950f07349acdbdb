/* The other end of a path check: it discards SENDs and lets a fixed pattern be READ, for a few peers and seconds. */
#include "cm/cm.h"

#include <errno.h>
#include <stdlib.h>

#define SESSION_LIMIT_NS (30 * NET_S)

enum {
	MAX_SESSIONS = 8
};

struct session {
	struct til_cm_id *id;
	struct til_qp *qp;
	struct til_timer expiry;
};

struct path_service {
	struct til_stack *stack;
	struct til_cm_id *listener;
	/* These are created when the first peer connects. */
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_mr *mr;
	uint8_t *pattern;
	struct session sessions[MAX_SESSIONS];
};

void path_fill_pattern(uint8_t bytes[PATH_TRANSFER_BYTES])
{
	for (size_t i = 0; i < PATH_TRANSFER_BYTES; i++)
		bytes[i] = (uint8_t)(i % 251);
}

static void end_session(struct til_timer *expiry)
{
	struct session *session = til_container_of(expiry, struct session, expiry);

	til_timer_cancel(&session->id->stack->timers, expiry);
	til_cm_destroy(session->id);
	if (session->qp)
		til_qp_destroy(session->qp);
	*session = (struct session){0};
}

static void on_session_event(void *context, const struct til_cm_event *event)
{
	struct session *session = context;

	if (event->type != TIL_CM_ESTABLISHED)
		end_session(&session->expiry);
}

static void discard(void *context, const struct til_payload *payload)
{
	(void)context;
	(void)payload;
}

static bool prepare(struct path_service *service)
{
	if (service->mr)
		return true;
	if (!service->pattern)
		service->pattern = malloc(PATH_TRANSFER_BYTES);
	if (!service->pattern || (!service->pd && til_pd_create(service->stack, &service->pd)) ||
	    (!service->cq && til_cq_create(service->stack, 1, &service->cq)))
		return false;
	path_fill_pattern(service->pattern);
	return !til_mr_register(service->pd, service->pattern, PATH_TRANSFER_BYTES, TIL_ACCESS_REMOTE_READ,
	                        &service->mr);
}

static int accept_session(struct path_service *service, struct session *session)
{
	struct path_offer offer = {htobe64((uintptr_t)service->pattern), htobe32(service->mr->rkey)};
	struct til_qp_options queues = {
	        .size = sizeof(queues), .send_cq = service->cq, .recv_sink = discard, .send_depth = 1};
	struct til_cm_options options = {
	        .size = sizeof(options), .private_data = &offer, .private_length = sizeof(offer)};
	int error = til_qp_create(service->pd, &queues, &session->qp);

	return error ? error : til_cm_accept(session->id, session->qp, &options);
}

static void on_request(void *context, const struct til_cm_event *event)
{
	struct path_service *service = context;
	struct session *session = service->sessions;

	while (session < service->sessions + MAX_SESSIONS && session->id)
		session++;
	if (session == service->sessions + MAX_SESSIONS || !prepare(service)) {
		til_cm_destroy(event->id);
		return;
	}
	*session = (struct session){.id = event->id, .expiry.fire = end_session};
	til_cm_set_handler(event->id, on_session_event, session);
	til_timer_set(&service->stack->timers, &session->expiry, service->stack->now_ns + SESSION_LIMIT_NS);
	if (accept_session(service, session))
		end_session(&session->expiry);
}

int path_service_start(struct til_stack *stack)
{
	struct path_service *service = calloc(1, sizeof(*service));

	if (!service)
		return til_fail(-ENOMEM, "out of memory for the connection manager");
	stack->cm->path_service = service;
	service->stack = stack;
	return cm_listen_for_path_checks(stack, on_request, service, &service->listener);
}

void path_service_free(struct til_stack *stack)
{
	struct path_service *service = stack->cm->path_service;

	if (!service)
		return;
	for (unsigned i = 0; i < MAX_SESSIONS; i++)
		til_timer_cancel(&stack->timers, &service->sessions[i].expiry);
	free(service->pattern);
	free(service);
}
