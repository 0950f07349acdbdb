/* The stack object, and what it offers to the network layer and the connection manager. */
#ifndef TIL_CORE_CORE_H
#define TIL_CORE_CORE_H

#include "core/counter_list.h"
#include "core/frame_queue.h"
#include "core/pool.h"
#include "core/random.h"
#include "core/slab.h"
#include "core/table.h"
#include "core/timer.h"
#include "wire/headers.h"
#include <pthread.h>
#include <sys/queue.h>
#include <tillite/prefetch.h>
#include <tillite/stack.h>
#include <tillite/verbs.h>

#define til_likely(condition) __builtin_expect(!!(condition), 1)
#define til_unlikely(condition) __builtin_expect(!!(condition), 0)
#define TIL_CACHE_LINE 64
#define TIL_MAX_INLINE 4096
#define TIL_COLD __attribute__((cold, noinline))
#define TIL_INLINE static inline __attribute__((always_inline))

TIL_INLINE void til_prefetch(const void *memory, size_t size)
{
	for (size_t at = 0; at < size; at += TIL_CACHE_LINE)
		__builtin_prefetch((const uint8_t *)memory + at, 1);
}

/* A queue pair's place in a line of those that wait to transmit. */
struct til_turn {
	struct til_turn *next;
	bool waiting;
};

struct til_line {
	struct til_turn *first, *last;
};

/* How many connections send full packets to a link at once. */
struct til_crowd {
	uint64_t epoch;
	uint32_t current, earlier;
};

struct til_link {
	bool up;
	bool bypasses_cache;
	uint8_t index;
	struct til_line acks, urgent, bulk;
	uint64_t urgent_until_ns; /* Until then, another urgent packet is expected. */
	struct til_frame_queue control;
	struct til_link_counters counters;
	struct til_link_options options;
	struct til_crowd crowd;
};

struct til_stack {
	uint64_t now_ns; /* The latest time that the driver gave. */
	uint64_t links_ready;
	uint64_t links_up;
	struct til_timers timers;
	struct til_table qps;
	struct til_table regions;
	uint32_t latest_qp_num; /* Of the last packet, so that queue pair is in the cache. */
	bool ipv4;
	struct til_stack_options options; /* With the defaults filled in. */
	uint64_t random_state;
	struct til_net *net;
	struct til_cm *cm;
	struct til_link *links[TIL_MAX_LINKS]; /* NULL until first up. */
	struct til_stack_counters counters;

	struct til_pool region_pool, held_packets, scoreboards;
	struct til_slab wqes[TIL_MAX_INLINE / TIL_CACHE_LINE + 2]; /* By their size in cache lines. */
	LIST_HEAD(, til_pd) pds;
	LIST_HEAD(, til_cq) cqs;
	LIST_HEAD(, til_srq) srqs;
	unsigned dealt[2]; /* Bulk and urgent connections given a link so far, so that each kind spreads. */
	struct til_frame_queue unrouted; /* Datagrams that wait for a neighbour. */
	struct til_timer unrouted_timer;
	struct til_qp_counters retired; /* Of queue pairs that are gone. */
	pthread_mutex_t report_lock;    /* Keeps @qps and @links still for a reader of counters. */
};

/* A caller's UDP port of 0 stands for the standard one. */
static inline struct til_address til_with_default_port(struct til_address address)
{
	if (!address.udp_port)
		address.udp_port = TIL_ROCE_UDP_PORT;
	return address;
}

/* Copy a whole frame into the link's queue, which leaves before data. Returns 0, -EMSGSIZE, -ENETDOWN or -ENOBUFS. */
int til_stack_send_frame(struct til_stack *stack, unsigned link, const void *frame, size_t length);

/*
 * Send a management datagram to @peer's QP1, from the UDP source port that picks @peer_lcore. It waits a second or
 * so for its neighbour if it must. @attempt picks among several links, so count it up with each retry.
 * Returns 0, -ENETUNREACH when no link reaches the peer, or -ENOBUFS.
 */
int til_stack_send_mad(struct til_stack *stack, const struct til_address *peer, unsigned peer_lcore, unsigned attempt,
                       const uint8_t mad[TIL_MAD_SIZE]);

/* The largest path MTU that every link to @peer carries; 0 if none reaches it or carries even the smallest. */
uint32_t til_stack_path_mtu(struct til_stack *stack, const struct til_address *peer);

/* Returns 0 if @mtu is a path MTU or 0, or else til_fail(-EINVAL). */
int til_check_path_mtu(uint32_t mtu);
/* Returns 0 if every link to @peer carries path MTU @mtu, or for 0 the smallest, or else til_fail(-EMSGSIZE). */
int til_stack_check_path_fits(struct til_stack *stack, const struct til_address *peer, uint32_t mtu);

/* Of data packets: the DSCP and the ECN bits. */
static inline uint8_t til_stack_traffic_class(const struct til_stack *stack)
{
	return (uint8_t)(stack->options.dscp << 2 | (stack->options.no_ecn ? 0 : TIL_ECN_CAPABLE));
}

/* The TIL_EXTENSION_ bits to offer to a peer. A connection uses those that both ends offer. */
uint32_t til_stack_extensions(const struct til_stack *stack);

/* A next hop's MAC was learnt or has changed: send what waited for it, and refresh the connections. */
void til_stack_neighbours_changed(struct til_stack *stack);

/* Tell the driver that a connection failed, or could not be made. */
void til_stack_report_failure(struct til_stack *stack);

struct til_stack *til_qp_stack(const struct til_qp *qp);
bool til_qp_is_rc(const struct til_qp *qp);
bool til_qp_has_srq(const struct til_qp *qp);
/* A second handler for the connection manager, called as, and before, the user's. NULL removes it. */
void til_qp_observe(struct til_qp *qp, til_event_fn *observer, void *context);

#endif
