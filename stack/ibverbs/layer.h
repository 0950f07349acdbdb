/*
 * The objects of tillite0. Each begins with the struct that libibverbs gives to programs, and wraps one of the stack's.
 * Flags, opcodes and statuses have the same numbers in both interfaces.
 */
#ifndef TILLITE_IBVERBS_LAYER_H
#define TILLITE_IBVERBS_LAYER_H

#include "endpoint.h"
#include "events.h"
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
	PORT = 1,
	/* RoCE has no LIDs. With this one, programs that exchange nothing else work within a host. */
	THIS_HOST_LID = 1,
	MAX_QUEUE_DEPTH = 1 << 15,
	MAX_CQ_DEPTH = 1 << 22,
	MAX_INLINE = 512,
	QP_EVENT_COUNT = TIL_EVENT_QP_LAST_WQE_REACHED + 1,
};

struct context {
	struct til_ibv_events events;
	atomic_uint users; /* The program, and each object that may still raise an event after it has closed. */
	struct verbs_context verbs; /* It ends in the struct ibv_context. */
};

struct pd {
	struct ibv_pd ibv;
	struct til_ibv_endpoint *endpoint;
	struct til_pd *til;
};

struct ah {
	struct ibv_ah ibv;
	struct til_address peer;
};

struct cq {
	union {
		struct ibv_cq ibv;
		struct ibv_cq_ex ex;
	};
	struct til_ibv_endpoint *endpoint;
	struct til_cq *til;
	bool armed;
	bool overrun_reported;
	unsigned empty_polls;
	struct til_ibv_event completion, overrun;
	pthread_mutex_t polling; /* Held from ibv_start_poll() to ibv_end_poll(), for @current. */
	struct ibv_wc current;
};

struct srq {
	struct ibv_srq ibv;
	struct til_ibv_endpoint *endpoint;
	struct til_srq *til;
	struct ibv_srq_attr attributes;
	struct til_ibv_event limit_reached;
};

/* Whether the program and its peer take turns to WRITE to each other: see await_answer() in cq.c. */
struct turns {
	uint64_t received; /* til_qp_writes_received() when the latest WRITE was posted. */
	unsigned count;    /* WRITEs in a row that were each answered by one. */
};

struct qp {
	union {
		struct ibv_qp ibv;
		struct ibv_qp_ex ex;
	};
	struct til_ibv_endpoint *endpoint;
	struct til_qp *til;
	struct turns turns;
	bool signal_all;
	bool failure_logged;
	bool dropping;                 /* UD: the link had no room for the latest datagram. */
	struct ibv_qp_attr attributes; /* All that the program has set. */
	struct batch *batch;           /* NULL unless the queue pair has the ibv_wr_*() calls. */
	struct til_ibv_event events[QP_EVENT_COUNT];
};

/* device.c */
extern struct ibv_device *const tillite_device;
void *system_function(const char *name);
void context_release(struct ibv_context *context);

/* The system library's function, for the objects of real devices. */
#define SYSTEM(name) ((__typeof__(&(name)))system_function(#name))

static inline bool is_foreign(const struct ibv_context *context)
{
	return context->device != tillite_device;
}

static inline struct context *context_of(struct ibv_context *context)
{
	return (struct context *)((char *)context - offsetof(struct context, verbs.context));
}

static inline struct til_ibv_events *async_events(struct ibv_context *context)
{
	return &context_of(context)->events;
}

/* Set errno, for a call that returns a pointer. */
static inline void *refuse(int error)
{
	errno = error;
	return NULL;
}

/* Turn the stack's status into an errno, which is also set. Programs probe for limits, so the log is at info level. */
static inline int to_errno(int status)
{
	if (!status)
		return 0;
	til_log(TIL_LOG_INFO, "%s", til_last_error());
	return errno = -status;
}

/* An object may be freed only once the program has acknowledged the events that it took. */
static inline void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *acked, unsigned delivered)
{
	pthread_mutex_lock(mutex);
	while (*acked < delivered)
		pthread_cond_wait(cond, mutex);
	pthread_mutex_unlock(mutex);
}

/* endpoint.c. All but the first need the lock. */
bool endpoint_is_opening(void);
/* Make a pass for a program that is polling. Returns how much work it did. */
unsigned endpoint_poll(struct til_ibv_endpoint *endpoint);
void endpoint_count_armed(struct til_ibv_endpoint *endpoint, bool armed);
/* til_ibv_unlock() without its pass, for a caller that has just made one or has queued nothing. */
void endpoint_leave(struct til_ibv_endpoint *endpoint);

/* port.c */
int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes, size_t size);
/* address.c: returns 0 or an errno. */
int address_of(const struct ibv_ah_attr *attributes, struct til_address *peer);

/* cq.c and cq_ex.c */
struct cq *create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attributes);
struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attributes);
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wcs);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
/* With the lock held: raise IBV_EVENT_CQ_ERR, once, if @cq has overrun. */
void report_overrun(struct cq *cq);

/* srq.c and qp.c */
/* With the lock held: log the diagnosis, once, if @qp has failed other than by the program's wish. */
void log_failure(struct qp *qp);
struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attributes);
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attributes);

/* qp_ex.c: give @qp the ibv_wr_*() calls. Returns 0 or an errno. */
int batch_create(struct qp *qp, uint64_t operations);
void batch_destroy(struct batch *batch);

/* post.c */
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
/* The same with the lock held. */
int post_send_locked(struct qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

#endif
