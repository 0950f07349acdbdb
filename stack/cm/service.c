/* Services: the ports that ids are bound to, and listen on. */
#include "cm/cm.h"

#include <errno.h>

enum {
	/* Below the source ports that requests make up for themselves. */
	FIRST_EPHEMERAL_PORT = 0x8000,
	EPHEMERAL_PORTS = 0x4000,
};

static struct til_cm_id *find_bound(struct til_stack *stack, uint64_t service_id)
{
	struct til_cm_id *id;

	LIST_FOREACH (id, &stack->cm->listeners, by_remote_id)
		if (cm_service_id(id) == service_id)
			return id;
	return NULL;
}

struct til_cm_id *cm_find_listener(struct til_stack *stack, uint64_t service_id)
{
	struct til_cm_id *id = find_bound(stack, service_id);

	return id && id->handler ? id : NULL;
}

uint16_t cm_find_owner(const struct til_stack *stack, uint64_t service_id)
{
	const struct til_sharing_ops *sharing = stack->options.sharing;

	return sharing && service_id <= UINT32_MAX
	               ? sharing->find_service(stack->options.sharing_context, (uint32_t)service_id)
	               : 0;
}

static int reserve(struct til_cm_id *id, uint16_t service)
{
	const struct til_stack_options *options = &id->stack->options;
	uint32_t service_id = (uint32_t)id->port_space << 16 | service;

	if (find_bound(id->stack, service_id))
		return -EADDRINUSE;
	if (options->sharing &&
	    (id->reservation = options->sharing->reserve_service(options->sharing_context, service_id)) < 0)
		return id->reservation;
	id->service = service;
	return 0;
}

static int reserve_any(struct til_cm_id *id)
{
	struct til_stack *stack = id->stack;
	unsigned first = (unsigned)til_random(&stack->random_state);
	int error = -EADDRINUSE;

	for (unsigned i = 0; i < EPHEMERAL_PORTS && error == -EADDRINUSE; i++) {
		uint16_t service = (uint16_t)(FIRST_EPHEMERAL_PORT + (first + i) % EPHEMERAL_PORTS);

		if (service % stack->options.lcore_count == stack->options.lcore)
			error = reserve(id, service);
	}
	return error;
}

/* The id is in state CM_LISTENING, but hears nothing while it has no handler. */
static struct til_cm_id *new_listener(struct til_stack *stack, til_cm_handler_fn *handler, void *context)
{
	struct til_cm_id *id = cm_new_id(stack, CM_LISTENING, handler, context);

	if (!id)
		return NULL;
	id->reservation = id->announcement = -1;
	LIST_INSERT_HEAD(&stack->cm->listeners, id, by_remote_id);
	return id;
}

int cm_listen_for_path_checks(struct til_stack *stack, til_cm_handler_fn *handler, void *context, struct til_cm_id **id)
{
	return (*id = new_listener(stack, handler, context)) ? 0 : -ENOMEM;
}

void cm_unbind(struct til_cm_id *id)
{
	const struct til_stack_options *options = &id->stack->options;

	LIST_REMOVE(id, by_remote_id);
	if (id->announcement >= 0) {
		id->stack->cm->closed_service = cm_service_id(id);
		id->stack->cm->closed_ns = id->stack->now_ns;
		options->sharing->release_service(options->sharing_context, id->announcement);
	}
	if (id->reservation >= 0)
		options->sharing->release_service(options->sharing_context, id->reservation);
}

int til_cm_bind(struct til_stack *stack, enum til_cm_port_space port_space, uint16_t *service, struct til_cm_id **out)
{
	unsigned owner = *service % stack->options.lcore_count;

	if (cm_check_port_space(port_space))
		return -EINVAL;
	if (*service && owner != stack->options.lcore)
		return til_fail(-EINVAL, "service %u belongs to lcore %u of %u, not to lcore %u", *service, owner,
		                stack->options.lcore_count, stack->options.lcore);

	struct til_cm_id *id = new_listener(stack, NULL, NULL);

	if (!id)
		return -ENOMEM;
	id->port_space = (uint16_t)port_space;

	int error = *service ? reserve(id, *service) : reserve_any(id);

	if (error)
		cm_free_id(id);
	if (error == -EADDRINUSE)
		return *service ? til_fail(error, "service %u has a listener already", *service)
		                : til_fail(error, "every ephemeral service is taken");
	if (error)
		return til_fail(error, "cannot reserve service %u: %s", *service, strerror(-error));
	*service = id->service;
	*out = id;
	return 0;
}

int til_cm_listen_on(struct til_cm_id *id, til_cm_handler_fn *handler, void *context)
{
	const struct til_stack_options *options = &id->stack->options;

	if (id->state != CM_LISTENING || !handler)
		return til_fail(-EINVAL, "a listener needs a handler, and an id from til_cm_bind()");
	if (options->sharing && id->announcement < 0 &&
	    (id->announcement = options->sharing->announce_service(options->sharing_context, cm_service_id(id))) < 0)
		return til_fail(id->announcement, "cannot listen on service %u: %s", id->service,
		                strerror(-id->announcement));
	id->handler = handler;
	id->context = context;
	return 0;
}

int til_cm_listen(struct til_stack *stack, uint16_t service, til_cm_handler_fn *handler, void *context,
                  struct til_cm_id **id)
{
	if (service == CM_PATH_SERVICE || !handler)
		return til_fail(-EINVAL, "a listener needs a handler and a service from 1 to 65535");

	int error = til_cm_bind(stack, TIL_CM_TCP, &service, id);

	if (!error && (error = til_cm_listen_on(*id, handler, context)))
		cm_free_id(*id);
	return error;
}
