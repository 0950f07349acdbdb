/* The other end of a path check: it discards SENDs and lets a fixed pattern be READ, for a few peers and seconds. */
#include "cm/cm.h"

#include <errno.h>
#include <stdlib.h>

#define VISIT_LIMIT_NS (30 * NET_S)

enum {
	MAX_VISITS = 8
};

struct visit {
	struct til_cm_id *id;
	struct til_qp *qp;
	struct til_timer expiry;
};

struct path_service {
	struct til_stack *stack;
	struct til_cm_id *listener;
	/* Made for the first visit. */
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_mr *mr;
	uint8_t *pattern;
	struct visit visits[MAX_VISITS];
};

void path_fill_pattern(uint8_t bytes[PATH_TRANSFER_BYTES])
{
	for (size_t i = 0; i < PATH_TRANSFER_BYTES; i++)
		bytes[i] = (uint8_t)(i % 251);
}

static void end_visit(struct til_timer *expiry)
{
	struct visit *visit = til_container_of(expiry, struct visit, expiry);

	til_timer_cancel(&visit->id->stack->timers, expiry);
	til_cm_destroy(visit->id);
	if (visit->qp)
		til_qp_destroy(visit->qp);
	*visit = (struct visit){0};
}

static void on_visit_event(void *context, const struct til_cm_event *event)
{
	struct visit *visit = context;

	if (event->type != TIL_CM_ESTABLISHED)
		end_visit(&visit->expiry);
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

static int accept_visit(struct path_service *service, struct visit *visit)
{
	struct path_offer offer = {htobe64((uintptr_t)service->pattern), htobe32(service->mr->rkey)};
	struct til_qp_options queues = {
	        .size = sizeof(queues), .send_cq = service->cq, .recv_sink = discard, .send_depth = 1};
	struct til_cm_options options = {
	        .size = sizeof(options), .private_data = &offer, .private_length = sizeof(offer)};
	int error = til_qp_create(service->pd, &queues, &visit->qp);

	return error ? error : til_cm_accept(visit->id, visit->qp, &options);
}

static void on_request(void *context, const struct til_cm_event *event)
{
	struct path_service *service = context;
	struct visit *visit = service->visits;

	while (visit < service->visits + MAX_VISITS && visit->id)
		visit++;
	if (visit == service->visits + MAX_VISITS || !prepare(service)) {
		til_cm_destroy(event->id);
		return;
	}
	*visit = (struct visit){.id = event->id, .expiry.fire = end_visit};
	til_cm_set_handler(event->id, on_visit_event, visit);
	til_timer_set(&service->stack->timers, &visit->expiry, service->stack->now_ns + VISIT_LIMIT_NS);
	if (accept_visit(service, visit))
		end_visit(&visit->expiry);
}

int path_service_start(struct til_stack *stack)
{
	struct path_service *service = calloc(1, sizeof(*service));

	if (!service)
		return til_fail(-ENOMEM, "out of memory for the connection manager");
	stack->cm->path_service = service;
	service->stack = stack;
	return cm_listen(stack, CM_PATH_SERVICE, on_request, service, &service->listener);
}

void path_service_free(struct til_stack *stack)
{
	struct path_service *service = stack->cm->path_service;

	if (!service)
		return;
	for (unsigned i = 0; i < MAX_VISITS; i++)
		til_timer_cancel(&stack->timers, &service->visits[i].expiry);
	free(service->pattern);
	free(service);
}
