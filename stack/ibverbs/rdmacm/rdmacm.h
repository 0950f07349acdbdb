/*
 * librdmacm.so.1 for the device tillite0. The stack's connection manager does what the kernel's would, on bare
 * connections, and queue pairs are driven through libibverbs, as the real library drives them.
 *
 * The loop's lock guards what the stack's handlers use, and cma_mutex the channels' queues. Take them in that order.
 */
#ifndef TILLITE_IBVERBS_RDMACM_H
#define TILLITE_IBVERBS_RDMACM_H

#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <sys/queue.h>
#include <tillite/cm.h>

#define CMA_PORT_NUM 1
#define CMA_PKEY 0xffff

enum cma_state {
	CMA_IDLE,
	CMA_BOUND,
	CMA_LISTENING,
	CMA_ADDRESS_RESOLVED,
	CMA_ROUTE_RESOLVED,
	CMA_REQUESTED, /* By the peer, and not yet answered. */
	CMA_STARTED,   /* This end has sent its request, or answered the peer's. */
};

struct cma_id {
	struct rdma_cm_id id;
	enum cma_state state;
	bool is_synchronous; /* It has a channel of its own, on which its calls wait for their outcome. */
	bool has_ended;      /* The program has been given the connection's last event. */
	uint8_t tos;
	uint8_t ack_timeout;       /* 0 unless the program has set it. */
	struct til_cm_id *service; /* Holds the port that it is bound to. */
	struct til_cm_id *connection;
	struct cma_id *listener; /* Until the program has been given the request. */
	unsigned unacknowledged; /* Events that the program holds. */
	struct ibv_sa_path_rec path;
	bool makes_queue_pairs; /* For its requests, from @queue_pair: see rdma_create_ep(). */
	struct ibv_qp_init_attr queue_pair;
	LIST_ENTRY(cma_id) among_all;
};

struct cma_event {
	struct rdma_cm_event event;
	TAILQ_ENTRY(cma_event) in_channel;
	uint8_t private_data[TIL_CM_ACCEPT_DATA_MAX];
};

struct cma_device {
	struct ibv_context *verbs;
	struct ibv_pd *pd; /* The default for every id, once the engine runs. */
	struct til_address gid;
	uint8_t active_mtu; /* An enum ibv_mtu. */
	bool kernel_routes; /* The kernel's routes say which peers can be reached. */
};

extern pthread_mutex_t cma_mutex;

static inline struct cma_id *cma_id_of(struct rdma_cm_id *id)
{
	return (struct cma_id *)id;
}

/* librdmacm's calls return 0, or -1 with errno set. @error may have either sign. */
static inline int cma_result(int error)
{
	if (!error)
		return 0;
	errno = error < 0 ? -error : error;
	return -1;
}

/* device.c */
/* Open tillite0, unless it is open. Returns NULL with errno set. */
const struct cma_device *cma_device(void);
/* Start the engine too, unless it runs. The calls below need it. Returns as cma_result() does. */
int cma_start(void);
/* Give @id the device. */
void cma_attach(struct cma_id *id);
/* Take the loop's lock. */
struct til_stack *cma_lock(void);
/* Send what was queued, and drop the lock. */
void cma_unlock(void);

/* id.c */
/* Returns NULL with errno set. The caller gives it a channel. */
struct cma_id *cma_new_id(enum rdma_port_space port_space);
/* End every connection, as the kernel does when a process exits. Call it with the loop's lock. */
void cma_disconnect_all(void);
/* In a forked child, whose parent keeps the connections. */
void cma_forget_ids(void);

/* channel.c */
/* Queue a copy of @event, and of its private data. */
int cma_post(const struct rdma_cm_event *event);
/* If @id is synchronous, wait for its next event, keep it in id->event, and fail if it reports a failure. */
int cma_complete(struct cma_id *id);
/* Drop the events of @id. Returns one of its requests that the program has not been given, or NULL once none is left.
 */
struct cma_id *cma_withdraw_events(struct cma_id *id);
void cma_await_acknowledgements(struct cma_id *id);
/* Acknowledge id->event, and close the channel of a synchronous id. */
void cma_leave_channel(struct cma_id *id);

/* address.c */
/* Set the addresses and the path of a request from @terms, once it has the device. */
void cma_describe_request(struct cma_id *id, const struct cma_id *listener, const struct til_cm_terms *terms);
/* The peer as the stack names it. */
struct til_address cma_peer(const struct cma_id *id);
bool cma_is_loopback(const struct sockaddr *address);
struct ibv_ah_attr cma_address_vector(const struct cma_id *id);

/* connect.c */
/* What becomes of an event as the program is given it, on the program's thread. */
void cma_act_on(struct rdma_cm_event *event);

/* queue_pair.c */
/* Take the id's RC queue pair, if it has one, to RTS, with at most @initiator_depth READs open. Returns an errno. */
int cma_ready_queue_pair(struct cma_id *id, uint8_t initiator_depth);
void cma_stop_queue_pair(struct cma_id *id);

#endif
