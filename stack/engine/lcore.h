/*
 * The state of one poll loop, in a struct for each job. It belongs to the thread that drives the lcore, except that
 * any thread may use the atomic members, and read the counters with til_counter_read().
 */
#ifndef TILLITE_ENGINE_LCORE_H
#define TILLITE_ENGINE_LCORE_H

#include "base/slices.h"
#include "core/frame.h"
#include "engine/loop_clock.h"
#include "engine/stalls.h"
#include "inspect/inspector.h"
#include "port/port.h"

/* The lcore's queues, and the links that its stack knows of. Masks have a bit for each link. */
struct lcore_ports {
	atomic_bool has_news;  /* A link or a neighbour has changed, or the process has forked. */
	unsigned latest_burst; /* How many frames the latest transmit burst had. */
	uint64_t links_up;
	uint64_t lossy_links; /* Those of links_up that ring no doorbell when they have room again. */
	uint64_t blocked;     /* Links whose queue holds frames for flush(). */
	struct port_queue *queues[TIL_MAX_PORTS + 2]; /* Ended by NULL. */
	struct port_queue *by_link[TIL_MAX_LINKS];    /* NULL while the link is down. */
};

enum idle_policy {
	IDLE_SPIN,           /* The core is the lcore's own. */
	IDLE_SHARED,         /* There is a core for every busy thread of the job. */
	IDLE_OVERSUBSCRIBED, /* Busy threads outnumber cores. */
};

/* Any thread may wait for the lcore while another drives it, so all of this is atomic or constant. */
struct lcore_idle {
	_Atomic enum idle_policy policy;
	bool frames_wake;               /* Every port can end a sleep. */
	struct port_queue *local_queue; /* For its hints about the peers on this host. */
	struct slices *_Atomic slices;  /* Of the core that the lcore is confined to, or NULL. */
	_Atomic uint64_t wake_at;       /* The next timer, as of the latest pass with the doorbell armed. */
	_Atomic uint64_t idled_at;
	_Atomic uint64_t brief_work_ns; /* Recent work in brief stretches, less that in long ones. */
	_Atomic uint64_t may_move_at;
	_Atomic uint64_t may_yield_at;
	atomic_uint waits_on_peers_cpu; /* In a row. */
	_Atomic uint64_t yields;
	_Atomic uint64_t sleeps;
};

struct lcore_hand_off {
	struct hand_off_ring *ring; /* Frames from other lcores; NULL if the engine has only this one. */
	uint64_t handed_over;
	uint64_t drops;
};

struct lcore_core {
	atomic_int number; /* -1 until the lcore has a core of its own. */
	int claim;         /* A socket whose name keeps other lcores off that core. */
};

struct til_lcore {
	struct til_stack *stack;
	struct tap *tap;
	struct doorbell *doorbell;
	struct til_engine *engine;
	uint16_t index;
	bool inherited; /* As the engine's. */
	struct loop_clock clock;
	struct lcore_hand_off hand_off;
	struct lcore_ports ports;
	struct lcore_idle idle;
	struct lcore_core core;
	struct lcore_stalls stalls;
};

/* lcore.c */
int lcore_create(struct til_engine *engine, unsigned index, struct til_lcore **lcore);
void lcore_destroy(struct til_lcore *lcore);
/* Give one burst from @p queue to the stack. @return How many frames it had. */
unsigned lcore_receive_from(struct til_lcore *lcore, struct port_queue *queue);

/* links.c */
/* Have the lcore call lcore_apply_news() in its next pass. Any thread. */
void lcore_notify(struct til_lcore *lcore);
/* Tell the stack of links and neighbours that have changed. @return Whether the lcore may be used. */
bool lcore_apply_news(struct til_lcore *lcore) __attribute__((cold));

/* hand_off.c */
/* Call it once the ports are open. */
int hand_off_open(struct til_lcore *lcore);
/* Copy each of @p frames that has a bit in @p strays to the lcore that owns it. They came by @p link. */
void hand_off(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, uint64_t strays);
unsigned hand_off_receive(struct til_lcore *lcore);

/* idle.c */
enum idle_policy idle_choose_policy(const struct til_settings *settings, unsigned busy_threads);

/* The steps of a pass that lcore.c shares with raw.c and hand_off.c. */

static inline uint64_t lcore_now(const struct til_lcore *lcore)
{
	return atomic_load_explicit(&lcore->clock.now, memory_order_relaxed);
}

/* @return Whether the lcore may be used. */
static inline bool lcore_check_news(struct til_lcore *lcore)
{
	return til_likely(!atomic_load_explicit(&lcore->ports.has_news, memory_order_relaxed)) ||
	       lcore_apply_news(lcore);
}

static inline unsigned queue_receive(struct port_queue *queue, struct til_frame *frames, uint8_t *links, unsigned limit)
{
	unsigned n = queue->ops->receive(queue, frames, links, limit);
	uint64_t bytes = 0;

	if (!n)
		return 0;
	for (unsigned i = 0; i < n; i++)
		bytes += frames[i].length;
	til_counter_add(&queue->rx.packets, n);
	til_counter_add(&queue->rx.bytes, bytes);
	return n;
}

/* Give frames to the stack, a run of one link's at a time. Those of a link that the stack lacks are dropped. */
static inline void lcore_deliver(struct til_lcore *lcore, struct til_frame *frames, const uint8_t *links, unsigned n,
                                 bool may_hand_off)
{
	for (unsigned first = 0, end = 1; first < n; first = end++) {
		unsigned link = links[first];

		while (end < n && links[end] == link)
			end++;
		if (til_unlikely(!lcore->ports.by_link[link]))
			continue;

		uint64_t strays = til_stack_receive(lcore->stack, link, frames + first, end - first, lcore_now(lcore));

		if (til_unlikely(strays) && may_hand_off)
			hand_off(lcore, link, frames + first, strays);
	}
}

static inline void lcore_send(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct port_queue *queue = lcore->ports.by_link[link];
	uint64_t bytes = 0;

	if (til_unlikely(queue->ops->send(queue, link, frames, n)))
		lcore->ports.blocked |= link_bit(link);
	for (unsigned i = 0; i < n; i++)
		bytes += til_frame_wire_length(&frames[i]);
	til_counter_add(&queue->tx.packets, n);
	til_counter_add(&queue->tx.bytes, bytes);
}

static inline void lcore_flush(struct til_lcore *lcore)
{
	for (uint64_t blocked = lcore->ports.blocked; til_unlikely(blocked); blocked &= blocked - 1) {
		unsigned link = (unsigned)__builtin_ctzll(blocked);
		struct port_queue *queue = lcore->ports.by_link[link];

		if (!queue->ops->flush(queue))
			lcore->ports.blocked &= ~link_bit(link);
	}
}

#endif
