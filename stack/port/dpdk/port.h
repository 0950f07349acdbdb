/* A port that a DPDK driver runs. The mlx5 and custom profiles differ only in how they find and prepare it. */
#ifndef TILLITE_PORT_DPDK_PORT_H
#define TILLITE_PORT_DPDK_PORT_H

#include "port/dpdk/eal.h"
#include "port/port.h"

#include <rte_ethdev.h>
#include <rte_spinlock.h>

struct zero_copy;

struct dpdk_queue {
	struct port_queue base;
	struct rte_mempool *pool;
	uint16_t port_id;
	bool receives; /* False where lcores outnumber the port's receive queues. */
	uint16_t tx_index;
	rte_spinlock_t *tx_lock; /* NULL unless lcores share a transmit queue. */
	rte_spinlock_t own_tx_lock;
	unsigned lent; /* How many of `rx` the engine has. */
	/* The first `unsent` of `tx` hold frames that the driver has yet to take; the rest, up to `held`, are blank. */
	unsigned unsent;
	unsigned held;
	struct rte_mbuf *rx[PORT_BURST];
	struct rte_mbuf *tx[PORT_BURST];
};

struct dpdk_port {
	struct port base;
	const struct til_device *device; /* NULL if the kernel does not know the port. */
	bool has_id;
	uint16_t id;
	uint16_t configured_mtu; /* 0 leaves it to the driver. */
	uint16_t rx_queues;
	bool wants_rss;
	struct zero_copy *zero_copy; /* NULL unless the port can send chains of mbufs from registered memory. */
};

/* mlx5.c and custom.c */
port_open_fn mlx5_ports_open, custom_ports_open;

/* port.c */
/* Append a port that has no id yet. @return NULL on failure; til_last_error() says why. */
struct dpdk_port *dpdk_port_create(const struct port_config *config, struct port_list *list);
/* How much of DPDK's memory the buffers of one port take. */
uint64_t dpdk_buffer_bytes(unsigned configured_mtu, unsigned lcores);
/* Configure a port that has its id, and start it. Call it under eal_lock(). */
int dpdk_port_start(struct dpdk_port *port);

/* queue.c: these are members of struct port_ops. */
unsigned dpdk_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n);
unsigned dpdk_queue_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n);
bool dpdk_queue_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n);
bool dpdk_queue_flush(struct port_queue *base);
void dpdk_queue_detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX]);

/* flows.c */
/* Steer the endpoint's frames to the queues of their lcores. Logs a warning if the port cannot. */
void flows_steer_to_lcores(const struct dpdk_port *port);
/* Steer every frame of the endpoint that no other rule takes to the first queue. */
int flows_steer_to_endpoint(const struct dpdk_port *port);

#endif
