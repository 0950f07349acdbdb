/**
 * @file The connection manager: standard CM messages over QP1, as Linux's rdma_cm speaks them.
 *
 * A service is a 16-bit port in rdma_cm's TCP port space. Threading is as in verbs.h.
 */
#ifndef TILLITE_CM_H
#define TILLITE_CM_H

#include <tillite/verbs.h>

#define TIL_CM_REQUEST_DATA_MAX 56
#define TIL_CM_ACCEPT_DATA_MAX 196
#define TIL_CM_REJECT_DATA_MAX 148

TIL_BEGIN_DECLS

/** A listener or one connection. */
struct til_cm_id;

enum til_cm_event_type {
	TIL_CM_CONNECT_REQUEST, /**< On a new id with the listener's handler: accept or reject it, now or later. */
	TIL_CM_ESTABLISHED,
	TIL_CM_REJECTED,
	TIL_CM_UNREACHABLE,
	TIL_CM_DISCONNECTED,
};

/** Lent for the duration of the handler. */
struct til_cm_event {
	enum til_cm_event_type type;
	struct til_cm_id *id;
	struct til_address peer;
	const void *private_data; /**< The whole field, zero-filled: the wire carries no length. */
	uint32_t private_length;
	uint16_t reject_reason;
	const char *diagnosis; /**< A sentence, for the last three types. */
};

/** Runs inside the stack's poll. It may call anything here and in verbs.h, til_cm_destroy() on its own id too. */
typedef void til_cm_handler_fn(void *context, const struct til_cm_event *event);

/** Zero means the default for every member. */
struct til_cm_options {
	size_t size; /**< sizeof(struct til_cm_options). */
	const void *private_data;
	uint32_t private_length;
	uint32_t path_mtu;   /**< Default: the largest that both ends' links carry. */
	uint16_t peer_lcore; /**< Which of a tillite peer's lcores listens; it picks the UDP source port. */
	uint64_t timeout_ns; /**< How long to try before TIL_CM_UNREACHABLE. */
};

/**
 * On an endpoint with several lcores, a service belongs to lcore `service % lcore_count`.
 * @retval -EADDRINUSE The service has a listener.
 */
TIL_API int til_cm_listen(struct til_stack *stack, uint16_t service, til_cm_handler_fn *handler, void *context,
			  struct til_cm_id **id);
/** Start connecting @p qp, which is in TIL_QP_INIT. The outcome comes to @p handler. */
TIL_API int til_cm_connect(struct til_qp *qp, const struct til_address *peer, uint16_t service,
			   const struct til_cm_options *options, til_cm_handler_fn *handler, void *context,
			   struct til_cm_id **id);
/** @p qp is ready to send and receive on return. */
TIL_API int til_cm_accept(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *options);
TIL_API int til_cm_reject(struct til_cm_id *id, const void *private_data, uint32_t private_length);
TIL_API void til_cm_set_handler(struct til_cm_id *id, til_cm_handler_fn *handler, void *context);
/** Flush the queue pair and tell the peer. TIL_CM_DISCONNECTED follows. */
TIL_API int til_cm_disconnect(struct til_cm_id *id);
/** No event follows. A peer still connected or connecting is told. Call it before destroying the queue pair. */
TIL_API void til_cm_destroy(struct til_cm_id *id);

TIL_END_DECLS

#endif
