/* An engine, and what the source files of this folder ask of each other. lcore.h has the state of one loop. */
#ifndef TILLITE_ENGINE_ENGINE_H
#define TILLITE_ENGINE_ENGINE_H

#include "engine/lcore.h"
#include "engine/neighbours.h"
#include "port/backends.h"

#include <sched.h>
#include <sys/queue.h>

/* The control thread makes the slow system calls, which lcores must not. It never waits for a peer. */
struct control {
	pthread_t thread;
	bool running;
	atomic_bool stopping;
	int epoll;
	int wake_fd;
};

struct til_engine {
	struct til_settings *settings;
	const struct profile *profile;
	struct endpoint_config endpoint;
	char locator[TIL_CARD_MAX]; /* What til_engine_card() returns. */
	bool inherited;             /* This is a forked child's copy, which must not be used. */
	unsigned lcore_count;
	struct til_lcore *lcores[TIL_MAX_LCORES];
	struct port_config port_config;
	struct port_list ports;
	unsigned network_ports; /* All but the last port, which serves the peers on this host. */
	struct neighbours neighbours;
	struct control control;
	struct inspector *inspector;
	LIST_ENTRY(til_engine) open;
};

static inline struct port *engine_local_port(const struct til_engine *engine)
{
	return engine->ports.ports[engine->network_ports];
}

/* engine.c */
/* Give the metrics of every open engine. */
telemetry_source_fn engine_each_metric;
int engine_refuse_inherited(void);

/* endpoint.c */
/* Choose the interfaces and the address, and reserve that. Call endpoint_close() whatever the result. */
int endpoint_open(struct endpoint_config *endpoint, const struct profile *profile, const struct til_settings *settings);
/* Before that, for one that shares its address: take the host's, and name its interface in @p settings. */
int endpoint_share_address(struct endpoint_config *endpoint, struct til_settings *settings);
void endpoint_close(struct endpoint_config *endpoint);

/* sharing.c: its context is the engine. */
extern const struct til_sharing_ops engine_sharing_ops;

/* reach.c */
/* Write the text that til_engine_card() returns and til_engine_reach() reads. */
void reach_write_locator(struct til_engine *engine);

/* ports.c */
/* Call ports_close() whatever the result. */
int ports_open(struct til_engine *engine);
void ports_close(struct til_engine *engine);
/* Publish which network ports have a carrier, and log the changes if @p log. @return Whether any has. */
bool ports_check_carriers(struct til_engine *engine, bool log);

/* control.c */
int control_start(struct til_engine *engine);
void control_stop(struct til_engine *engine);
void control_wake(struct til_engine *engine);
/* Have the lcore's doorbell rung once, when one of its queues' wake_fds becomes readable. */
void control_wake_on_frames(struct til_lcore *lcore);

/* cores.c */
/* Keep the calling thread, and so those that it starts, off the lcores' cores. @return Whether to restore @p before. */
bool cores_keep_clear(const struct til_settings *settings, cpu_set_t *before);

/* metrics.c */
int metrics_open(struct til_engine *engine, int socket);

#endif
