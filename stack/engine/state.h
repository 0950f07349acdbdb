/* The engine and its lcores, and what their source files ask of each other. */
#ifndef TILLITE_ENGINE_STATE_H
#define TILLITE_ENGINE_STATE_H

#include "engine/loop_clock.h"
#include "engine/neighbours.h"
#include "engine/peers.h"
#include "engine/shm_port.h"
#include "engine/wire.h"
#include "inspect/inspector.h"

#include <sched.h>
#include <sys/queue.h>

enum idle_policy {
	IDLE_SPIN,    /* The core is the lcore's own. */
	IDLE_ROOMY,   /* There is a core for every busy thread of the job. */
	IDLE_CROWDED, /* Busy threads outnumber cores. */
};

struct traffic {
	uint64_t packets;
	uint64_t bytes;
};

struct port_counters {
	struct traffic rx;
	struct traffic tx;
};

/* Links are numbered wires first, then local peers. What is not atomic belongs to the thread that drives the lcore. */
struct til_lcore {
	struct til_stack *stack;
	struct tap *tap;
	struct doorbell *bell;
	_Atomic uint64_t now;
	struct loop_clock clock;
	atomic_bool attention; /* There is news of links or neighbours, or the process has forked. */
	bool orphaned;         /* This is a forked child's copy. */
	uint16_t index;
	uint16_t local_port;
	unsigned wire_count;
	unsigned latest_burst; /* The frames that it sent. */
	uint64_t wires_up;
	uint64_t wires_blocked;
	struct rte_ring *handed; /* Frames from other lcores; NULL if there are none. */
	struct port_counters local_counters;
	_Atomic uint64_t wake_at; /* Its next timer, as of the latest pass with the doorbell armed. */
	_Atomic enum idle_policy policy;
	atomic_uint rounds_beside_peer;
	struct shm_queue local;

	struct til_engine *engine;
	_Atomic uint64_t changed_links;
	struct wire_queue *wires[TIL_MAX_PORTS];
	struct port_counters wire_counters[TIL_MAX_PORTS];
	struct rte_mbuf *lent[WIRE_BURST]; /* To the caller of til_raw_receive(). */
	unsigned lent_count;
	uint64_t handed_over;
	uint64_t hand_off_drops;
	_Atomic uint64_t yields;
	_Atomic uint64_t sleeps;
	_Atomic uint64_t may_move_at;
	_Atomic uint64_t idled_at;
	_Atomic uint64_t chatter_ns; /* Recent work in brief stretches, less that in long ones. */
	_Atomic uint64_t may_yield_at;
	atomic_uint callers; /* Local peers that asked for their link, as workers do of a server. */
	int core;            /* -1 until it has one of its own. */
	int core_claim;
};

enum {
	MAX_CALLERS = 2 * TIL_MAX_LINKS
};

/* The thread that makes the system calls which lcores must not. It never waits for a peer. */
struct control {
	pthread_t thread;
	bool running;
	atomic_bool stopping;
	int epoll;
	int nudge;
	int callers[MAX_CALLERS]; /* Accepted, but yet to speak. */
	unsigned next_caller;
};

struct til_engine {
	struct til_settings *settings;
	char name[GREETING_NAME_MAX];
	char card[TIL_CARD_MAX];
	struct site site;
	bool orphaned;
	bool frames_wake; /* Every port can end a sleep. */
	unsigned lcore_count;
	struct til_lcore *lcores[TIL_MAX_LCORES];
	int bells_fd;
	struct doorbell *bells;
	struct shm_port local;
	struct peers peers;
	unsigned wire_count;
	struct wire wires[TIL_MAX_PORTS];
	struct neighbours neighbours;
	struct zero_copy zero_copy;
	struct control control;
	struct inspector *inspector;
	LIST_ENTRY(til_engine) open;
};

/* engine.c */
/* Visit every open engine, none of which closes meanwhile. */
void engine_each(void (*visit)(struct til_engine *engine, void *context), void *context);
int engine_refuse_orphan(void);

/* ports.c */
int ports_open(struct til_engine *engine);
void ports_close(struct til_engine *engine);

/* control.c */
enum watch {
	WATCH_NUDGE,
	WATCH_LISTENER,
	WATCH_CALLER,
	WATCH_PEER,
	WATCH_FRAMES
};

int control_start(struct til_engine *engine);
void control_stop(struct til_engine *engine);
void control_nudge(struct til_engine *engine);
int control_watch(struct til_engine *engine, int fd, enum watch watch, unsigned index);
void control_unwatch(struct til_engine *engine, int fd);
/* Have the doorbell rung once when one of the lcore's packet sockets has a frame. */
void control_wake_on_frames(struct til_lcore *lcore);

/* links.c */
/* Tell every lcore that the link's state has changed. Any thread. */
void engine_announce_link(struct til_engine *engine, unsigned link);
void lcore_alert(struct til_lcore *lcore);
/* Act on the news. @return Whether the lcore may be used. */
bool lcore_attend(struct til_lcore *lcore) __attribute__((cold));

/* lcore.c */
int lcore_create(struct til_engine *engine, unsigned index, struct til_lcore **lcore);
void lcore_destroy(struct til_lcore *lcore);
unsigned lcore_receive_local(struct til_lcore *lcore);

/* hand_off.c */
int hand_off_open(struct til_lcore *lcore);
/* Pass on the frames in @p strays, which came by @p link. @p mbufs stay the caller's; NULL has the frames copied. */
void hand_off(struct til_lcore *lcore, unsigned link, const struct til_frame *frames, struct rte_mbuf *const *mbufs,
              uint64_t strays);
unsigned hand_off_receive(struct til_lcore *lcore);

/* cores.c */
/* Keep the calling thread, and so those that it starts, off the lcores' cores. @return Whether to restore @p before. */
bool cores_keep_clear(const struct til_settings *settings, cpu_set_t *before);

/* idle.c */
enum idle_policy idle_choose_policy(const struct til_settings *settings, unsigned busy_threads);

/* report.c */
int report_open(struct til_engine *engine);

#endif
