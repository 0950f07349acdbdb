/* One lcore's stack and its links: the state that net, rc, cm and dispatch build on. Nothing here calls them. */
#ifndef TIL_CORE_CORE_H
#define TIL_CORE_CORE_H

#include "base/likely.h"
#include "core/counter_list.h"
#include "core/frame_queue.h"
#include "core/pool.h"
#include "core/random.h"
#include "core/slab.h"
#include "core/table.h"
#include "core/timer.h"
#include "wire/build.h"
#include <assert.h>
#include <pthread.h>
#include <sys/queue.h>
#include <tillite/metrics.h>
#include <tillite/prefetch.h>
#include <tillite/stack.h>
#include <tillite/verbs.h>

/* Write a member that a report reads from another thread. It compiles to a plain store. */
#define til_publish(member, value) __atomic_store_n(&(member), (value), __ATOMIC_RELAXED)
#define TIL_CACHE_LINE 64
#define TIL_MAX_INLINE 4096
#define TIL_COLD __attribute__((cold, noinline))
#define TIL_INLINE static inline __attribute__((always_inline))

TIL_INLINE void til_prefetch(const void *memory, size_t size)
{
	for (size_t at = 0; at < size; at += TIL_CACHE_LINE)
		__builtin_prefetch((const uint8_t *)memory + at, 1);
}

/* A queue pair's node in a til_tx_queue. */
struct til_tx_entry {
	struct til_tx_entry *next;
	bool queued;
};

/* The queue pairs that have something to send on a link, served in round robin. */
struct til_tx_queue {
	struct til_tx_entry *first, *last;
};

/* The incast degree of a link: how many connections sent it a full packet in this epoch, and in the one before. */
struct til_incast {
	uint64_t epoch;
	uint32_t current, earlier;
};

struct til_link {
	bool up;
	bool bypasses_cache;
	uint8_t index;
	struct til_tx_queue acks, urgent, bulk;
	uint64_t urgent_until_ns; /* Urgent traffic is recent until then, and bulk senders keep a small window. */
	struct til_frame_queue control;
	struct til_link_counters counters;
	struct til_link_options options;
	struct til_incast incast;
	uint32_t buffer_report; /* options.receive_bytes, as ACKs carry it. */
	char why_down[192];     /* What the driver said when it took the link down, or "". */
};

struct til_stack {
	uint64_t now_ns; /* The latest time that the driver gave. */
	uint64_t links_ready;
	uint64_t links_up;
	struct til_timers timers;
	struct til_table qps;
	struct til_table regions;
	uint32_t latest_qp_num; /* Of the last packet received. That queue pair needs no prefetch. */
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
	LIST_HEAD(, til_fanout) fanouts;
	unsigned next_link[2]; /* Round-robin counters that spread bulk and urgent connections over the links. */
	struct til_frame_queue unrouted; /* Datagrams that wait for their next hop's MAC address. */
	struct til_timer unrouted_timer;
	struct til_destination *destinations; /* See net/sharing.c. */
	struct til_qp_counters retired;       /* The sums of destroyed queue pairs. */
	pthread_mutex_t report_lock;          /* Held to change @qps or @links, and by other threads to read them. */
};

/* A caller's UDP port of 0 stands for the standard one. */
static inline struct til_address til_with_default_port(struct til_address address)
{
	if (!address.udp_port)
		address.udp_port = TIL_ROCE_UDP_PORT;
	return address;
}

static inline bool til_is_same_endpoint(const struct til_address *a, const struct til_address *b)
{
	return a->udp_port == b->udp_port && !memcmp(a->ip, b->ip, sizeof(a->ip));
}

/* Copy a whole frame into the link's queue, which leaves before data. Returns 0, -EMSGSIZE, -ENETDOWN or -ENOBUFS. */
int til_stack_send_frame(struct til_stack *stack, unsigned link, const void *frame, size_t length);
/* Like til_stack_send_frame(), but keeps til_frame.owner, the peer's lcore that the frame is for. */
int til_link_queue_frame(struct til_stack *stack, struct til_link *link, const struct til_frame *frame);
/* Does nothing if @entry is not queued. */
void til_tx_queue_remove(struct til_tx_queue *queue, struct til_tx_entry *entry);
/* The link in @mask at position @spread, modulo how many there are. NULL if @mask is empty. */
struct til_link *til_link_pick(struct til_stack *stack, uint64_t mask, unsigned spread);
/* The largest path MTU whose packets reach @peer over @link, or 0 if not even the smallest does. */
uint32_t til_link_path_mtu(const struct til_stack *stack, const struct til_link *link, const struct til_address *peer);
/* The headers of frames to queue pair @qp_num at @peer, through next hop @mac. The caller sets the source port. */
struct til_flow til_link_flow(const struct til_stack *stack, const struct til_link *link, const uint8_t mac[6],
                              const struct til_address *peer, uint32_t qp_num);
/* A UDP source port whose low bits steer frames to @peer_lcore. @entropy fills the rest, for ECMP to hash,
 * unless the link has only the ports of its sockets. */
uint16_t til_source_port(const struct til_link *link, unsigned entropy, unsigned peer_lcore);

/* A virtual cable, such as a veth pair, passes merged datagrams on as they are, and only a UDP socket cuts them up. */
bool til_stack_reads_virtual_cable(const struct til_stack *stack);

/* The low bits of the stack's queue-pair numbers: its slot, if it shares its address, or else its lcore. */
static inline uint32_t til_stack_qp_bits(const struct til_stack *stack)
{
	return stack->options.sharing ? stack->options.address.udp_port - TIL_ROCE_UDP_PORT : stack->options.lcore;
}

/* The IP traffic class of data packets: the DSCP and the ECN bits. */
static inline uint8_t til_stack_traffic_class(const struct til_stack *stack)
{
	return (uint8_t)(stack->options.dscp << 2 | (stack->options.no_ecn ? 0 : TIL_ECN_CAPABLE));
}

/* The TIL_EXTENSION_ bits to offer to a peer. A connection uses those that both ends offer. */
static inline uint32_t til_stack_extensions(const struct til_stack *stack)
{
	return stack->options.plain_rc ? 0 : TIL_EXTENSION_SELECTIVE_REPEAT;
}

/* Tell the driver that a connection failed, or could not be made. */
static inline void til_stack_report_failure(struct til_stack *stack)
{
	if (stack->options.on_failure)
		stack->options.on_failure(stack->options.failure_context);
}

#endif
