/*
 * The connection manager's state.
 *
 * An id outlives til_cm_destroy() for as long as its peer may need an answer, and only its own timer frees it. So a
 * handler may destroy any id without pulling it from under the code that called the handler.
 */
#ifndef TIL_CM_CM_H
#define TIL_CM_CM_H

#include "cm/mad.h"
#include "net/explain.h"
#include "net/sharing.h"
#include "rc/qp.h"

/* The first retransmission timeout of a message. */
#define CM_FIRST_WAIT_NS (4 * NET_MS)

enum {
	CM_BUCKETS = 1024,
	CM_MAX_PENDING = 16384,
	CM_PATH_SERVICE = 0,
	CM_RETRIES_FOREVER = 7,
};

enum cm_state {
	CM_LISTENING,
	CM_REQ_SENT,
	CM_REQ_RECEIVED,
	CM_REP_SENT,
	CM_REP_RECEIVED, /* Of a bare connection, until til_cm_establish(). */
	CM_ESTABLISHED,
	CM_SUPERSEDED, /* The peer has reused its queue pair. The id's timer is about to report the disconnection. */
	CM_DREQ_SENT,
	CM_CLOSED,
};

/* @waited_ns sums expired timeouts, not elapsed time, so a stack that was not polled for a while still retries. */
struct cm_retry {
	uint64_t wait_ns;
	uint64_t waited_ns;
	uint64_t limit_ns;
	unsigned transmissions;
};

struct til_cm_id {
	struct til_stack *stack;
	enum cm_state state;
	til_cm_handler_fn *handler; /* NULL once no event is to follow. */
	void *context;
	struct til_qp *qp; /* NULL unless @has_qp, and for a bare connection. */
	uint32_t qp_num;
	bool has_qp; /* False before it is accepted and after it has ended. */

	bool active;
	bool released;
	bool indexed;
	bool tillite_peer;
	bool unbatched; /* The peer set CM_TAG_UNBATCHED. */
	bool mtu_fixed;
	bool limit_fixed;
	bool heard_mra;
	bool dreq_held;
	bool is_searching; /* The peer's UDP port is not known yet: see search.c. */
	bool keeps_alive;  /* Both ends are bare and tillite: see presence.c. */
	bool peer_has_srq;
	uint8_t latest_slot; /* That the search has tried. */
	uint8_t traffic_class;
	int reservation, announcement; /* A listener's handles from til_sharing_ops, or negative. */
	uint32_t qkey;
	uint16_t port_space;
	uint16_t service;
	uint16_t peer_service; /* A request's source port. */
	uint16_t peer_lcore;
	uint32_t local_id;
	uint32_t remote_id;
	uint64_t remote_guid;
	uint64_t transaction;
	struct til_qp_attributes attributes;

	struct til_timer timer;
	struct cm_retry retry;
	struct cm_mad sent; /* The latest message, kept for retransmission. */

	LIST_ENTRY(til_cm_id) among_all;
	LIST_ENTRY(til_cm_id) by_remote_id; /* A listener uses this link for til_cm.listeners. */
	LIST_ENTRY(til_cm_id) by_remote_qp;
};

LIST_HEAD(cm_id_list, til_cm_id);

struct til_cm {
	struct til_table by_local_id;
	struct cm_id_list all;
	struct cm_id_list listeners;
	struct cm_id_list by_remote_id[CM_BUCKETS];
	struct cm_id_list by_remote_qp[CM_BUCKETS];
	unsigned id_count;
	unsigned established_count;
	unsigned stateless_replies;
	uint64_t guid;
	uint32_t closed_service; /* Of the latest listener to be destroyed. */
	uint64_t closed_ns;
	struct til_address found_at; /* These three are of the latest search that found its listener. */
	uint32_t found_service;
	uint64_t found_ns;
	bool warned_of_mtu, warned_of_translation, warned_of_slot;
	struct path_service *path_service;
};

/* A message that has arrived, and where to answer it. */
struct cm_arrival {
	struct til_stack *stack;
	struct til_address source;
	const struct cm_mad *mad;
	uint32_t sender_id;
};

static inline uint32_t cm_service_id(const struct til_cm_id *id)
{
	return (uint32_t)id->port_space << 16 | id->service;
}

/* The entry points, which stack/dispatch calls */

/* Set stack->cm. Returns 0 or a til_fail() code. */
int til_cm_create(struct til_stack *stack);
/* Free every id, with no event. It runs before the queue pairs go, and also when stack->cm is NULL. */
void til_cm_free(struct til_stack *stack);
/*
 * A datagram to QP1 that passed the ICRC, Q_Key and length checks. A frame does not carry its sender's own UDP port,
 * so that of @source is a point-to-point link's peer's, or else 4791.
 */
int til_cm_receive(struct til_stack *stack, const struct til_address *source, const uint8_t mad[TIL_MAD_SIZE]);
/* A MAD came with a wrong ICRC. If it is a request whose addresses were translated, say so to both ends. */
void til_cm_check_translation(struct til_stack *stack, const struct til_packet *packet);
/* The link to a process on this host has gone down if @was_linked, or else has been refused. */
void til_cm_lose_peer(struct til_stack *stack, const struct til_address *peer, const char *why, bool was_linked);

/* id.c */

/* Returns NULL if memory is short; til_last_error() says so. */
struct til_cm_id *cm_new_id(struct til_stack *stack, enum cm_state state, til_cm_handler_fn *handler, void *context);
void cm_free_id(struct til_cm_id *id);
void cm_set_state(struct til_cm_id *id, enum cm_state state);
/* Enter @id in the tables by the peer's id and queue pair. This ends any older connection to that queue pair. */
void cm_index(struct til_cm_id *id);
void cm_unindex(struct til_cm_id *id);
/* Whether one more request may wait for its program. Counts the drop if not. */
bool cm_has_room_for_request(struct til_stack *stack);
struct til_cm_id *cm_find_local(const struct cm_arrival *arrival, uint32_t local_id);
struct til_cm_id *cm_find_remote(const struct cm_arrival *arrival);
/* Call the id's handler with @event, after filling in its id and peer. */
void cm_notify(struct til_cm_id *id, struct til_cm_event event);
void cm_establish(struct til_cm_id *id, const void *private_data, uint32_t private_length);

/* options.c */

/* Copy, check and fill in the defaults, but for the path MTU and the two timeouts. */
int cm_read_options(struct til_cm_options *options, const struct til_cm_options *given, uint32_t private_max);
int cm_check_port_space(enum til_cm_port_space port_space);
/* @qp may be NULL. */
int cm_check_qp(struct til_qp *qp);
/* Give @id its queue pair, or for NULL the number in @options. */
void cm_take_qp(struct til_cm_id *id, struct til_qp *qp, const struct til_cm_options *options);
/* Set those attributes of @id that depend neither on the peer nor on options. */
void cm_init_attributes(struct til_cm_id *id);
void cm_apply_options(struct til_cm_id *id, const struct til_cm_options *options);
/* Take @qp to RTS on the terms agreed. */
int cm_ready_qp(const struct til_cm_id *id, struct til_qp *qp);
void cm_note_mtus(struct til_cm_id *id, uint32_t own_mtu, uint32_t peer_mtu);

/* send.c */

struct cm_mad cm_message(const struct til_cm_id *id, enum cm_attribute attribute);
struct cm_mad cm_reply_to(const struct cm_arrival *arrival, enum cm_attribute attribute);
void cm_write_tag(const struct til_stack *stack, struct cm_tag_key *key, struct cm_tag_context *context,
                  uint32_t extensions, uint8_t mtu);
void cm_write_ip_header(const struct til_cm_id *id, uint16_t source_port, struct cm_ip_header *header);
void cm_write_rejection(struct cm_mad *mad, enum cm_subject subject, enum til_cm_reject_reason reason,
                        uint32_t acceptable_mtu);
void cm_send(struct til_cm_id *id, const struct cm_mad *mad);
/* Send an MRA: the program has the message, and has yet to answer it. */
void cm_ask_to_wait(struct til_cm_id *id, enum cm_subject subject);
void cm_send_reply(const struct cm_arrival *arrival, const struct cm_mad *mad);
/* Start the timer that retransmits id->sent. */
void cm_start_retries(struct til_cm_id *id, uint64_t first_wait_ns, uint64_t limit_ns);
/* From the timer: wait again, for longer. Returns false, with no timer set, once the limit is reached. */
bool cm_wait_again(struct til_cm_id *id);
/* From the timer: retransmit id->sent. After several tries, also probe the path for a diagnosis. */
void cm_resend(struct til_cm_id *id);

/* active.c and passive.c */

void cm_on_request_timer(struct til_cm_id *id);
void cm_receive_rep(const struct cm_arrival *arrival, struct til_cm_id *id);
/* If a changed request, such as one with a smaller path MTU, may overcome @rej, go on with that and return true. */
bool cm_adapt_to_rejection(struct til_cm_id *id, const struct cm_rej *rej);
int cm_receive_req(struct cm_arrival *arrival);
void cm_on_reply_timer(struct til_cm_id *id);

/* service.c */

struct til_cm_id *cm_find_listener(struct til_stack *stack, uint64_t service_id);
/* The UDP port of the process that listens on the service, among those that share the address; or 0. */
uint16_t cm_find_owner(const struct til_stack *stack, uint64_t service_id);
int cm_listen_for_path_checks(struct til_stack *stack, til_cm_handler_fn *handler, void *context,
                              struct til_cm_id **id);
void cm_unbind(struct til_cm_id *id);

/* search.c */

void cm_search_start(struct til_cm_id *id, const struct til_address *gid);
/* Call before each repetition of the request. */
void cm_search_on(struct til_cm_id *id);
void cm_write_referral(struct til_stack *stack, uint64_t service_id, bool to_tillite, struct cm_referral *referral);
void cm_search_end(struct til_cm_id *id, const struct til_address *listener);
bool cm_search_is_young(const struct til_cm_id *id);
/* Whether to leave another stack's request unanswered, though the service has no listener. */
bool cm_may_reopen(const struct til_stack *stack, uint64_t service_id);
/* The answer was "no listener". Returns whether the request goes on all the same. */
bool cm_follow_referral(struct til_cm_id *id, const struct cm_referral *referral);

/* lookup.c */

void cm_write_lookup(struct til_cm_id *id, const struct til_cm_options *options);
int cm_receive_lookup(struct cm_arrival *arrival);
void cm_answer_lookup(struct til_cm_id *id, enum til_cm_lookup_status status, const struct til_cm_options *options);
void cm_receive_lookup_reply(const struct cm_arrival *arrival, struct til_cm_id *id);

/* presence.c */

/* Call once the connection is established. */
void cm_keep_alive(struct til_cm_id *id);
void cm_on_keepalive_timer(struct til_cm_id *id);
void cm_receive_keepalive(const struct cm_arrival *arrival, struct til_cm_id *id);

/* close.c */

void cm_on_timer(struct til_timer *timer);
void cm_observe_qp(void *context, const struct til_event *event);
/* End a connection that is not established: tell the peer with a REJ, and the handler with @type. */
void cm_abandon(struct til_cm_id *id, enum til_cm_reject_reason reason, enum til_cm_event_type type, const char *format,
                ...) TIL_PRINTF(4, 5);
void cm_close(struct til_cm_id *id, const char *why);
/* Close, and give the handler its last event. */
void cm_end(struct til_cm_id *id, struct til_cm_event event);
/* Keep a closed id for as long as repeated messages may come. */
void cm_linger(struct til_cm_id *id);
void cm_supersede(struct til_cm_id *id);
void cm_receive_rej(const struct cm_arrival *arrival, struct til_cm_id *id);
void cm_receive_dreq(const struct cm_arrival *arrival, struct til_cm_id *id);
void cm_finish_disconnecting(struct til_cm_id *id);

/* path_service.c */

enum {
	PATH_TRANSFER_BYTES = 64 * 1024
};

/* The private data of the path service's REP: where the peer may READ the test pattern. */
struct path_offer {
	uint64_t address;
	uint32_t rkey;
} TIL_WIRE;

void path_fill_pattern(uint8_t bytes[PATH_TRANSFER_BYTES]);
int path_service_start(struct til_stack *stack);
/* Frees only its own memory: the stack is about to free the rest. */
void path_service_free(struct til_stack *stack);

#endif
