/* What the parts of the verbs transport share. All channels use one device, completion queue and receive queue. */
#ifndef PS_VERBS_STATE_H
#define PS_VERBS_STATE_H

#include "protocol/buffer.h"
#include "protocol/nanoseconds.h"
#include "transport/verbs/verbs_transport.h"
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <sys/queue.h>

#define VERBS_SEND_DEPTH 256u
/* Receive buffers come in pools of this many, which are added as more answers can be outstanding. */
#define VERBS_POOL_RECEIVES 256u
#define VERBS_MAX_RECEIVE_POOLS 15u
#define VERBS_PARTLY_DEVICE_ERROR                                                                                      \
	"a request lies only in part within a registered device buffer; register the whole as one"
#define VERBS_BUCKETS 256u
#define VERBS_WINDOW_BUFFERS 16u
/* Marks a receive's wr_id, whose low bits are the buffer's index. A send's wr_id is a 32-bit sequence number. */
#define VERBS_RECEIVE_TAG (UINT64_C(1) << 32)

/* Registered buffers of one size. */
struct verbs_pool {
	uint8_t *memory;
	struct ibv_mr *mr;
	uint32_t size;
	uint32_t count;
	uint32_t free_count;
	void *free[VERBS_POOL_RECEIVES];
};

enum verbs_pool_use {
	VERBS_FOR_SENDS,
	VERBS_FOR_WRITES,
	VERBS_FOR_WINDOWS,
	VERBS_FOR_RECEIVES, /* The first of several. */
	VERBS_POOLS = VERBS_FOR_RECEIVES + VERBS_MAX_RECEIVE_POOLS
};

/* Memory that the caller has registered. */
struct verbs_region {
	uintptr_t begin;
	uintptr_t end;
	struct ibv_mr *mr;
	bool writable;
	bool is_device;
};

struct verbs_transport {
	struct ps_transport base;
	struct sockaddr_storage source; /* AF_UNSPEC lets the kernel's routes choose. */
	uint8_t traffic_class;
	uint8_t ack_timeout;
	struct rdma_event_channel *cm_events;
	int wake_fd;

	/* Created with the first connection. */
	struct ibv_pd *pd;
	struct ibv_comp_channel *cq_events;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct verbs_pool pools[VERBS_POOLS];
	uint32_t receives;     /* How many buffers the receive queue has. */
	uint32_t max_receives; /* How many it may come to have. */
	struct verbs_bounced_window {
		void *data;
		size_t bytes;
	} bounced_windows[VERBS_WINDOW_BUFFERS];
	atomic_bool has_device;

	struct ps_buffer regions; /* struct verbs_region, in address order. */
	size_t region_count;
	LIST_HEAD(, verbs_channel) channels;
	LIST_HEAD(, verbs_channel) by_queue_pair[VERBS_BUCKETS];
	unsigned channel_count;
	unsigned polls;

	/* Shared with sleeping threads. */
	atomic_uint connecting;
	atomic_uint sleepers;
	atomic_bool woken;
	atomic_bool cq_is_armed;
	atomic_bool events_pending;
};

enum verbs_stage {
	VERBS_CONNECTING,
	VERBS_CONNECTED,
	VERBS_STOPPED
};

struct verbs_channel {
	struct ps_channel base;
	struct verbs_transport *transport;
	struct rdma_cm_id *id;
	enum verbs_stage stage;
	struct ps_connect how;
	uint8_t request_data[56];
	uint64_t deadline_ns;
	uint64_t free_ns; /* When a destroyed channel may be freed; 0 until it is destroyed. */
	uint32_t max_inline;
	const char *failure; /* Why a post failed. It is reported by the next poll, the only source of events. */

	/* Work requests that are not known to be complete. */
	struct verbs_posted {
		void *cookie;
		void *bounce;
		struct verbs_pool *pool;
	} posted[VERBS_SEND_DEPTH];
	uint32_t oldest;
	uint32_t next;
	uint32_t unsignalled;

	LIST_ENTRY(verbs_channel) link;
	LIST_ENTRY(verbs_channel) bucket; /* Once it has a queue pair. */
};

/* device.c */

/* Prepare for one more queue pair on @context, creating the shared queues and buffers if it is the first. */
int verbs_device_use(struct verbs_transport *transport, struct ibv_context *context);
void verbs_device_close(struct verbs_transport *transport);
int verbs_post_receive(struct verbs_transport *transport, uint32_t number);
void verbs_reserve_receives(struct ps_transport *base, uint64_t count);

static inline const struct verbs_pool *verbs_receive_pool(const struct verbs_transport *transport, uint32_t number)
{
	return &transport->pools[VERBS_FOR_RECEIVES + number / VERBS_POOL_RECEIVES];
}

static inline uint8_t *verbs_receive_buffer(const struct verbs_transport *transport, uint32_t number)
{
	return verbs_receive_pool(transport, number)->memory + (size_t)(number % VERBS_POOL_RECEIVES) * PS_SEND_MAX;
}

/* memory.c */

/* @use is an enum verbs_pool_use, or a later pool of receive buffers. */
int verbs_pool_create(struct verbs_transport *transport, unsigned use);
void verbs_memory_destroy(struct verbs_transport *transport);
/* The registered region that holds all of those bytes, or NULL. */
const struct verbs_region *verbs_region_of(const struct verbs_transport *transport, const void *data, size_t bytes);
/* Whether the range overlaps device memory, which the CPU must not access. */
bool verbs_touches_device(const struct verbs_transport *transport, const void *data, size_t bytes);
int verbs_register(struct ps_transport *base, void *address, size_t bytes, unsigned flags, int dmabuf_fd);
int verbs_unregister(struct ps_transport *base, void *address);
int verbs_open_window(struct ps_channel *base, void *data, uint64_t bytes, struct ps_window *window);
void verbs_close_window(struct ps_channel *base, struct ps_window *window, bool filled);

static inline void *verbs_pool_take(struct verbs_pool *pool)
{
	return pool->free_count ? pool->free[--pool->free_count] : NULL;
}

static inline void verbs_pool_give(struct verbs_pool *pool, void *buffer)
{
	pool->free[pool->free_count++] = buffer;
}

/* channel.c */

extern const struct ps_channel_ops verbs_channel_ops;

void verbs_channel_close(struct verbs_channel *channel, const char *format, ...) TIL_PRINTF(2, 3);
void verbs_channel_free(struct verbs_channel *channel);
void verbs_complete(struct verbs_transport *transport, const struct ibv_wc *completion);

/* connect.c */

int verbs_connect(struct ps_transport *base, const struct ps_connect *how, struct ps_channel **connected);
/*
 * Handle the connection manager's events, deadlines and failed posts, and free destroyed channels. It makes system
 * calls. Call it only after a poll that found no completion.
 */
unsigned verbs_handle_events(struct verbs_transport *transport);

#endif
