/**
 * @file The connection manager: standard CM messages over QP1, as Linux's rdma_cm speaks them.
 *
 * A service is a 16-bit port, in rdma_cm's TCP port space unless said otherwise. Threading is as in verbs.h.
 *
 * A connection ends with one of REJECTED, UNREACHABLE and DISCONNECTED, which leaves its queue pair flushed and in
 * TIL_QP_ERROR. Every id, whatever became of it, is the caller's until til_cm_destroy().
 *
 * A **bare** connection is made with only the number of a queue pair, which the caller moves through its states with
 * what til_cm_terms() gives. It offers no extensions, and it ends when a tillite peer's process does.
 */
#ifndef TILLITE_CM_H
#define TILLITE_CM_H

#include <tillite/verbs.h>

#define TIL_CM_REQUEST_DATA_MAX 56
#define TIL_CM_ACCEPT_DATA_MAX 196
#define TIL_CM_REJECT_DATA_MAX 148
/** In the UDP port space: of a request, and of its acceptance or rejection. */
#define TIL_CM_LOOKUP_DATA_MAX 180
#define TIL_CM_LOOKUP_REPLY_DATA_MAX 136

TIL_BEGIN_DECLS

/** A listener or one connection. */
struct til_cm_id;

/** With rdma_cm's numbers. */
enum til_cm_port_space {
	TIL_CM_TCP = 0x0106,
	/** A request looks up a UD queue pair (SIDR). It ends at once, with TIL_CM_ESTABLISHED or TIL_CM_UNREACHABLE.
	 */
	TIL_CM_UDP = 0x0111,
};

enum til_cm_event_type {
	TIL_CM_CONNECT_REQUEST, /**< On a new id with the listener's handler: accept or reject it, now or later. */
	TIL_CM_ESTABLISHED,
	TIL_CM_REJECTED,
	TIL_CM_UNREACHABLE,
	TIL_CM_DISCONNECTED,     /**< By either end, or because the queue pair failed. */
	TIL_CM_CONNECT_RESPONSE, /**< A bare request was accepted: ready the queue pair, then til_cm_establish(). */
};

/** The reject_reason of a lookup that ends with TIL_CM_UNREACHABLE; 0 if no answer came. */
enum til_cm_lookup_status {
	TIL_CM_LOOKUP_FOUND = 0,
	TIL_CM_LOOKUP_NO_LISTENER = 1,
	TIL_CM_LOOKUP_REJECTED = 2,
};

/** The reasons that tillite gives, with InfiniBand's numbers. A peer may give others. */
enum til_cm_reject_reason {
	TIL_CM_REJECT_NO_RESOURCES = 3,
	TIL_CM_REJECT_TIMEOUT = 4,
	TIL_CM_REJECT_UNKNOWN_ID = 6,
	TIL_CM_REJECT_NO_LISTENER = 8,
	TIL_CM_REJECT_TRANSPORT = 9,
	TIL_CM_REJECT_STALE = 10,
	TIL_CM_REJECT_ADDRESS = 12,
	TIL_CM_REJECT_PATH_MTU = 26,
	TIL_CM_REJECT_BY_PROGRAM = 28,
};

/** The event, and what it points to, is valid only until the handler returns. */
struct til_cm_event {
	enum til_cm_event_type type;
	struct til_cm_id *id;
	struct til_address peer;
	const void *private_data; /**< The whole field, zero-filled: the wire carries no length. */
	uint32_t private_length;
	uint16_t reject_reason;
	const char *diagnosis; /**< Why it ended, for TIL_CM_REJECTED, _UNREACHABLE and _DISCONNECTED. */
	bool orderly;          /**< TIL_CM_DISCONNECTED: one end asked for it, and nothing failed. */
};

/** Runs inside the stack's poll. It may call anything here and in verbs.h, til_cm_destroy() on its own id too. */
typedef void til_cm_handler_fn(void *context, const struct til_cm_event *event);

/** Zero means the default for every member. */
struct til_cm_options {
	size_t size; /**< sizeof(struct til_cm_options). */
	const void *private_data;
	uint32_t private_length;
	uint32_t path_mtu;           /**< Default: the largest that both ends' links carry. */
	uint16_t peer_lcore;         /**< Which of a tillite peer's lcores listens; it picks the UDP source port. */
	uint64_t timeout_ns;         /**< How long to try before TIL_CM_UNREACHABLE. Default: 10 s. */
	uint8_t responder_resources; /**< READs and atomics served at once. Default: TIL_MAX_RD_ATOMIC. */
	uint8_t initiator_depth;     /**< READs and atomics issued at once, if the peer serves as many. Likewise. */
	uint8_t ack_timeout;         /**< For plain RC, as til_qp_attributes.timeout. Default: 16, which is 268 ms. */
	uint8_t transmissions;       /**< Plain RC: tries of a packet, 1 to 8 (default). Set by the connecting end. */
	uint8_t rnr_transmissions;   /**< Of a message that finds no receive here: 1 to 7. Default: no limit. */
	uint32_t qp_num;             /**< For a bare connection, or to accept a lookup. */
	uint32_t qkey;               /**< To accept a lookup. */
	enum til_cm_port_space port_space; /**< For til_cm_request(). Default: TIL_CM_TCP. */
	uint16_t source_port;  /**< The service that a request says it comes from. Default: one from 49152 up. */
	uint8_t traffic_class; /**< That a request asks the peer to use. Default: the stack's. */
	bool has_srq;          /**< Of a bare connection's queue pair. */
	/** The two depths are as in rdma_cm: 0 is none, and more than TIL_MAX_RD_ATOMIC is that many. */
	bool literal_depths;
};

/** What the peer has said of its end, and what the two have agreed so far. */
struct til_cm_terms {
	size_t size; /**< Set it to sizeof(struct til_cm_terms) before the call. */
	struct til_address peer;
	uint16_t peer_service; /**< The one connected to, or a request's source port. */
	uint32_t peer_qp_num;
	uint32_t qkey; /**< From a lookup. */
	bool peer_has_srq;
	uint8_t traffic_class;
	/* For this end's queue pair, as in struct til_qp_attributes. */
	uint32_t rq_psn, sq_psn, path_mtu;
	uint8_t max_dest_rd_atomic, max_rd_atomic, min_rnr_timer, timeout, retry_cnt, rnr_retry;
};

/**
 * Take @p service, or for 0 set it to a free one, without listening yet. Processes that share an address (engine.h)
 * share its services too.
 * @retval -EADDRINUSE It is taken.
 */
TIL_API int til_cm_bind(struct til_stack *stack, enum til_cm_port_space port_space, uint16_t *service,
                        struct til_cm_id **id);
TIL_API int til_cm_listen_on(struct til_cm_id *id, til_cm_handler_fn *handler, void *context);

/**
 * On an endpoint with several lcores, a service belongs to lcore `service % lcore_count`.
 * @retval -EINVAL     The service is 0, which answers path checks (path.h), or belongs to another lcore.
 * @retval -EADDRINUSE The service has a listener.
 */
TIL_API int til_cm_listen(struct til_stack *stack, uint16_t service, til_cm_handler_fn *handler, void *context,
                          struct til_cm_id **id);
/**
 * Start connecting @p qp, an RC one in TIL_QP_INIT. The outcome comes to @p handler. @p options may be NULL.
 * A UDP port of 0 in @p peer means 4791 or, if the stack shares its address, whichever process has the service.
 * @retval -EMSGSIZE The path MTU asked for does not fit the link.
 */
TIL_API int til_cm_connect(struct til_qp *qp, const struct til_address *peer, uint16_t service,
                           const struct til_cm_options *options, til_cm_handler_fn *handler, void *context,
                           struct til_cm_id **id);
/** As til_cm_connect(), for a bare connection of til_cm_options.qp_num, or for a lookup. */
TIL_API int til_cm_request(struct til_stack *stack, const struct til_address *peer, uint16_t service,
                           const struct til_cm_options *options, til_cm_handler_fn *handler, void *context,
                           struct til_cm_id **id);
/** After TIL_CM_CONNECT_RESPONSE, tell the peer that this end is ready. No TIL_CM_ESTABLISHED follows here. */
TIL_API int til_cm_establish(struct til_cm_id *id);
TIL_API int til_cm_terms(const struct til_cm_id *id, struct til_cm_terms *terms);
/**
 * @p qp is NULL for a bare connection, whose queue pair must be ready by now, and for a lookup, which has no more
 * events. Otherwise @p qp is ready to send and receive on return. Its first message may come just before
 * TIL_CM_ESTABLISHED does. After a failure the request is still to be rejected or destroyed.
 */
TIL_API int til_cm_accept(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *options);
/** Refuse a request, or a TIL_CM_CONNECT_RESPONSE. */
TIL_API int til_cm_reject(struct til_cm_id *id, const void *private_data, uint32_t private_length);
/** The path MTU that the connection has or, of a request, will have unless til_cm_accept() lowers it. */
TIL_API uint32_t til_cm_path_mtu(const struct til_cm_id *id);
TIL_API void til_cm_set_handler(struct til_cm_id *id, til_cm_handler_fn *handler, void *context);
/** Flush the queue pair and tell the peer. TIL_CM_DISCONNECTED follows. */
TIL_API int til_cm_disconnect(struct til_cm_id *id);
/** No event follows. A peer still connected or connecting is told. Call it before destroying the queue pair. */
TIL_API void til_cm_destroy(struct til_cm_id *id);

TIL_END_DECLS

#endif
