/**
 * @file Queue pairs, memory regions and completion queues, meaning what they mean in libibverbs, and sinks.
 *
 * Threading: every object belongs to one til_stack, and one thread at a time may use a stack and its objects.
 * Nothing here blocks, and only creation allocates. Frames move when the stack's driver polls it (engine.h).
 */
#ifndef TILLITE_VERBS_H
#define TILLITE_VERBS_H

#include <tillite/address.h>

#define TIL_MAX_SGE 8
#define TIL_MAX_MESSAGE (UINT32_C(1) << 31)
/** A local key that covers all of the process's memory, so that a buffer to send or receive needs no region. */
#define TIL_LKEY_ANY 0u

TIL_BEGIN_DECLS

struct til_stack;
struct til_pd;
struct til_cq;
struct til_qp;
struct til_srq;

/* Sinks */

enum til_payload_flags {
	TIL_PAYLOAD_FIRST = 1 << 0,
	TIL_PAYLOAD_LAST = 1 << 1,
	TIL_PAYLOAD_WITH_IMM = 1 << 2,
	/** To a receive sink, with no data: a WRITE with immediate data has ended, and no region's sink was told. */
	TIL_PAYLOAD_WRITTEN = 1 << 3,
};

/** One packet's payload, valid only until the sink returns. It may be unaligned. */
struct til_payload {
	const void *data;
	uint32_t length;
	uint32_t flags;
	uint64_t address; /**< WRITE: the remote address of data[0]. SEND: its offset in the message. */
	uint32_t imm_data;
	struct til_qp *qp;
};

/**
 * Takes payloads in place of memory: after the ICRC, sequence and access checks, exactly once and in order.
 * It must not block. It may post work requests, register and deregister other regions and call til_qp_abort(),
 * but not destroy the queue pair.
 */
typedef void til_sink_fn(void *context, const struct til_payload *payload);

/* Protection domains and memory regions */

enum til_access {
	TIL_ACCESS_LOCAL_WRITE = 1 << 0,
	TIL_ACCESS_REMOTE_WRITE = 1 << 1,
	TIL_ACCESS_REMOTE_READ = 1 << 2,
	TIL_ACCESS_REMOTE_ATOMIC = 1 << 3,
	/**
	 * Store a WRITE's last 8 bytes at once and after all the others, for a thread that spins on them. If its last
	 * packet is shorter, that holds for the last 4, 2 or 1.
	 */
	TIL_ACCESS_ORDERED = 1 << 8,
};

/** Read-only to the caller. */
struct til_mr {
	void *address;
	uint64_t length;
	uint32_t lkey;
	uint32_t rkey;
};

TIL_API int til_pd_create(struct til_stack *stack, struct til_pd **pd);
/** @retval -EBUSY A region or queue still uses it. */
TIL_API int til_pd_destroy(struct til_pd *pd);

/** Pins nothing and reuses freed entries, so a region per request is cheap. */
TIL_API int til_mr_register(struct til_pd *pd, void *address, uint64_t length, unsigned access, struct til_mr **mr);
/** Give @p mr, from til_mr_register(), another domain, range and rights. It keeps its keys, and all after a failure. */
TIL_API int til_mr_reregister(struct til_mr *mr, struct til_pd *pd, void *address, uint64_t length, unsigned access);
/** A region at remote addresses [0, @p length) whose RDMA WRITEs go to @p sink. */
TIL_API int til_mr_register_sink(struct til_pd *pd, uint64_t length, til_sink_fn *sink, void *context,
                                 struct til_mr **mr);
/** From now on no packet touches the memory, not even one of a message that has begun. */
TIL_API void til_mr_deregister(struct til_mr *mr);

/* Completions */

/** The numbers are those of enum ibv_wc_status. */
enum til_wc_status {
	TIL_WC_SUCCESS = 0,
	TIL_WC_LOC_LEN_ERR = 1,
	TIL_WC_LOC_QP_OP_ERR = 2,
	TIL_WC_LOC_PROT_ERR = 4,
	TIL_WC_WR_FLUSH_ERR = 5,
	TIL_WC_BAD_RESP_ERR = 7,
	TIL_WC_LOC_ACCESS_ERR = 8,
	TIL_WC_REM_INV_REQ_ERR = 9,
	TIL_WC_REM_ACCESS_ERR = 10,
	TIL_WC_REM_OP_ERR = 11,
	TIL_WC_RETRY_EXC_ERR = 12,
	TIL_WC_RNR_RETRY_EXC_ERR = 13,
};

enum til_wc_opcode {
	TIL_WC_SEND,
	TIL_WC_RDMA_WRITE,
	TIL_WC_RDMA_READ,
	TIL_WC_COMP_SWAP,
	TIL_WC_FETCH_ADD,
	TIL_WC_RECV = 128,
	TIL_WC_RECV_RDMA_WITH_IMM,
};

enum til_wc_flags {
	TIL_WC_GRH = 1 << 0,
	TIL_WC_WITH_IMM = 1 << 1
};

struct til_wc {
	uint64_t wr_id;
	void *qp_context;
	enum til_wc_status status;
	enum til_wc_opcode opcode;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t src_qp;
	uint32_t flags;
};

TIL_API int til_cq_create(struct til_stack *stack, uint32_t depth, struct til_cq **cq);
/** @retval -EBUSY A queue pair still uses it. */
TIL_API int til_cq_destroy(struct til_cq *cq);
/** Take up to @p n completions. @return How many, or -EOVERFLOW once the queue has overrun. */
TIL_API int til_cq_poll(struct til_cq *cq, struct til_wc *wcs, uint32_t n);
/** Change the depth, and keep the completions. @retval -EINVAL More than @p depth of them are waiting. */
TIL_API int til_cq_resize(struct til_cq *cq, uint32_t depth);
/** Runs as the completion is being added, so it must not call the stack. */
typedef void til_cq_notify_fn(void *context);
/**
 * Call @p notify once, for the next completion. With @p solicited_only, that is the next one that is an error, or the
 * receive of a message sent with TIL_SEND_SOLICITED; it does not narrow an earlier request that is still in force.
 */
TIL_API void til_cq_arm(struct til_cq *cq, bool solicited_only, til_cq_notify_fn *notify, void *context);
TIL_API const char *til_wc_status_str(enum til_wc_status status);

/* Work requests */

struct til_sge {
	void *address;
	uint32_t length;
	uint32_t lkey;
};

enum til_wr_opcode {
	TIL_WR_RDMA_WRITE,
	TIL_WR_RDMA_WRITE_WITH_IMM,
	TIL_WR_SEND,
	TIL_WR_SEND_WITH_IMM,
	TIL_WR_RDMA_READ,
	TIL_WR_ATOMIC_CMP_AND_SWP,
	TIL_WR_ATOMIC_FETCH_AND_ADD,
};

enum til_send_flags {
	TIL_SEND_FENCE = 1 << 0,
	TIL_SEND_SIGNALED = 1 << 1, /**< Without it a tillite peer may delay its ACK, to cover several messages. */
	TIL_SEND_SOLICITED = 1 << 2,
	TIL_SEND_INLINE = 1 << 3,
	TIL_SEND_MAY_DROP = 1 << 4, /**< UD: if the link has no room, drop the datagram and complete, not -EAGAIN. */
};

struct til_send_wr {
	uint64_t wr_id;
	const struct til_sge *sges;
	uint32_t sge_count;
	enum til_wr_opcode opcode;
	uint32_t flags;
	uint32_t imm_data; /**< Sent as it lies in memory. */
	uint64_t remote_address;
	uint32_t rkey;
	union {
		struct {
			uint64_t compare_add;
			uint64_t swap;
		} atomic;
		struct {
			const struct til_address *peer;
			uint32_t qp_num;
			uint32_t qkey;
		} ud;
	};
};

struct til_recv_wr {
	uint64_t wr_id;
	const struct til_sge *sges;
	uint32_t sge_count;
};

/* Asynchronous events */

enum til_event_type {
	TIL_EVENT_COMM_EST,            /**< The first packet arrived from the peer. */
	TIL_EVENT_QP_FATAL,            /**< It failed for any reason but the next two and the caller's own wish. */
	TIL_EVENT_QP_REQ_ERR,          /**< It failed on the peer's invalid request. */
	TIL_EVENT_QP_ACCESS_ERR,       /**< It failed on the peer's key, range or rights. */
	TIL_EVENT_CQ_ERR,              /**< It failed because its completion queue overran. */
	TIL_EVENT_QP_LAST_WQE_REACHED, /**< It is in error, and takes no more from its shared receive queue. */
	TIL_EVENT_SRQ_LIMIT_REACHED,
};

/** The event, and what it points to, is valid only until the handler returns. */
struct til_event {
	enum til_event_type type;
	struct til_qp *qp;
	struct til_srq *srq;
	const char *diagnosis; /**< As til_qp_diagnosis(). */
};

/** Runs when the stack next fires its timers, never inside another call, so it may destroy the object. */
typedef void til_event_fn(void *context, const struct til_event *event);

/* Shared receive queues */

struct til_srq_options {
	size_t size; /**< sizeof(struct til_srq_options). */
	uint32_t depth;
	uint32_t max_sge;
	til_event_fn *event_handler;
	void *context;
};

TIL_API int til_srq_create(struct til_pd *pd, const struct til_srq_options *options, struct til_srq **srq);
/** @retval -EBUSY A queue pair still uses it. */
TIL_API int til_srq_destroy(struct til_srq *srq);
/** Returns as til_qp_post_send() does. */
TIL_API int til_srq_post_recv(struct til_srq *srq, const struct til_recv_wr *wrs, uint16_t n);
/** Raise TIL_EVENT_SRQ_LIMIT_REACHED, once, when a message leaves fewer than @p limit receives. */
TIL_API void til_srq_arm(struct til_srq *srq, uint32_t limit);

/* Queue pairs */

enum til_qp_type {
	TIL_QP_RC,
	TIL_QP_UD
};
enum til_qp_state {
	TIL_QP_RESET,
	TIL_QP_INIT,
	TIL_QP_RTR,
	TIL_QP_RTS,
	TIL_QP_ERROR
};

/** Zero means the default for every member after the queues. */
struct til_qp_options {
	size_t size; /**< sizeof(struct til_qp_options). */
	enum til_qp_type type;
	struct til_cq *send_cq;
	struct til_cq *recv_cq; /**< May be NULL with a receive sink. */
	struct til_srq *srq;
	til_sink_fn *recv_sink; /**< Takes every SEND, with @ref context: no receives, no RNR, no completions. */
	void *context;
	uint32_t send_depth;
	uint32_t recv_depth;
	uint32_t max_sge;
	uint32_t max_inline;
	uint32_t qkey;
	bool signal_all;
	bool urgent;                 /**< Its packets leave before those of other queue pairs. */
	til_event_fn *event_handler; /**< Called with @ref context. */
	/**
	 * The peer may see a long WRITE as one WRITE for each packet. On a socket link that is faster, because packets
	 * of one size leave together, and a WRITE's first packet is longer than its others.
	 */
	bool may_split_writes;
};

/** What two tillite ends may agree on beyond plain RC; docs/rocev2.md specifies them. */
enum til_extension {
	/** With timeouts that follow the round trip, probes, delayed ACKs, a window, and failure after a silence. */
	TIL_EXTENSION_SELECTIVE_REPEAT = 1 << 0,
};

/** The most READs and atomics that a queue pair keeps open, in each direction. */
#define TIL_MAX_RD_ATOMIC 16

/** An RC connection's parameters, named and coded as in struct ibv_qp_attr. Zero is not a default here. */
struct til_qp_attributes {
	size_t size; /**< sizeof(struct til_qp_attributes). */

	/* Read on entering TIL_QP_RTR. */
	struct til_address peer;
	uint32_t dest_qp_num;
	uint32_t rq_psn;
	uint32_t path_mtu;   /**< In bytes; 0 for the largest that the link carries. */
	uint32_t extensions; /**< Both ends must give the same. */
	uint32_t access;     /**< The TIL_ACCESS_REMOTE_ operations that the peer may ask for. */
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;

	/* Read on entering TIL_QP_RTS. */
	uint8_t max_rd_atomic;
	uint8_t timeout; /**< 4.096 us times 2 to this power; 0 waits for ever. Unused with selective repeat. */
	uint8_t retry_cnt;
	uint8_t rnr_retry; /**< 7 is unlimited. */
	uint32_t sq_psn;
};

/** A new RC queue pair is in TIL_QP_INIT, for the connection manager (cm.h) or til_qp_modify(); a UD one in RTS. */
TIL_API int til_qp_create(struct til_pd *pd, const struct til_qp_options *options, struct til_qp **qp);
/** Stops at once: no memory is touched afterwards, and its completions leave their queues. */
TIL_API void til_qp_destroy(struct til_qp *qp);
/**
 * Move to @p state: from RESET to INIT, from INIT to RTR or straight to RTS, from RTR to RTS, or from anywhere to
 * ERROR (which flushes) or RESET (which forgets requests, completions and the connection). Not from its own sink.
 *
 * @param attributes NULL unless an RC queue pair goes to RTR or RTS.
 * @retval -EINVAL      No such transition, or an attribute is out of range. The queue pair is unchanged.
 * @retval -ENETUNREACH No link reaches the peer.
 * @retval -EMSGSIZE    The path MTU does not fit the link.
 */
TIL_API int til_qp_modify(struct til_qp *qp, enum til_qp_state state, const struct til_qp_attributes *attributes);
/** Change til_qp_attributes.access and .min_rnr_timer of an RC queue pair in RTR or RTS. @retval -EINVAL */
TIL_API int til_qp_set_responder(struct til_qp *qp, uint32_t access, uint8_t min_rnr_timer);
/** Change the Q_Key of a UD queue pair. */
TIL_API void til_qp_set_qkey(struct til_qp *qp, uint32_t qkey);
/** How many more requests the send queue can take now. */
TIL_API uint32_t til_qp_send_room(const struct til_qp *qp);
/** How many whole WRITEs the queue pair has received. */
TIL_API uint64_t til_qp_writes_received(const struct til_qp *qp);
/** Queue every delayed ACK of the stack now, as before the process exits. */
TIL_API void til_stack_flush_acks(struct til_stack *stack);
TIL_API uint32_t til_qp_num(const struct til_qp *qp);
TIL_API void *til_qp_context(const struct til_qp *qp);
TIL_API enum til_qp_state til_qp_state(const struct til_qp *qp);
TIL_API uint32_t til_qp_path_mtu(const struct til_qp *qp);
/** Enter TIL_QP_ERROR and flush both queues. @p reason becomes the diagnosis. */
TIL_API void til_qp_abort(struct til_qp *qp, const char *reason);
/** Why the queue pair failed: the peer, the operation, its key and range, what was last heard and when. */
TIL_API const char *til_qp_diagnosis(const struct til_qp *qp);

/**
 * Queue work requests. @p wrs is copied; the memory it names must last until the request completes, unless inline.
 *
 * @return How many leading requests were queued or, if none was:
 * @retval -EAGAIN   The send queue is full. Poll, then post again. An unsignalled request frees its place on its ACK.
 * @retval -EINVAL   wrs[0] is malformed. The queue pair is unharmed.
 * @retval -ENOTCONN The queue pair is not yet ready to send. (One in error takes requests, and flushes them.)
 */
TIL_API int til_qp_post_send(struct til_qp *qp, const struct til_send_wr *wrs, uint16_t n);
/** Queue receives. Returns as til_qp_post_send() does. */
TIL_API int til_qp_post_recv(struct til_qp *qp, const struct til_recv_wr *wrs, uint16_t n);

TIL_END_DECLS

#endif
