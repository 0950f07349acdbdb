/* A port that a DPDK driver runs. The mlx5 and custom profiles differ only in how they find and prepare it. */
#ifndef TILLITE_PORT_DPDK_PORT_H
#define TILLITE_PORT_DPDK_PORT_H

#include "port/dpdk/eal.h"
#include "port/port.h"

#include <rte_ethdev.h>
#include <rte_spinlock.h>

enum {
	DPDK_MAX_BOND_MEMBERS = 4 /* The most that a card bonds in hardware. */
};

struct rte_flow;
struct strays;
struct zero_copy;

struct dpdk_queue {
	struct port_queue base;
	struct rte_mempool *pool;
	uint16_t port_id;
	bool receives; /* False where lcores outnumber the port's receive queues. */
	uint16_t tx_index;
	uint16_t tx_count;       /* From tx_index on: one, or one for each member of a hardware bond. */
	rte_spinlock_t *tx_lock; /* NULL unless lcores share a transmit queue. */
	rte_spinlock_t own_tx_lock;
	struct doorbell *doorbell;
	uint32_t armed_ticket; /* The doorbell's, when the receive interrupt was last armed. */
	/* The engine has the first `lent` of `rx`, and the next `stashed` wait for its next call. */
	unsigned lent;
	unsigned stashed;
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
	uint16_t bond_members; /* Of a hardware bond; otherwise 0. */
	bool wants_rss;
	bool wants_interrupts;
	struct strays *strays;       /* NULL unless the port takes rules for single sources. */
	struct zero_copy *zero_copy; /* NULL unless the port can send chains of mbufs from registered memory. */
};

/* mlx5.c and custom.c */
port_open_fn mlx5_ports_open, custom_ports_open;

/* port.c */
/* Append a port that has no id yet. @return NULL on failure; til_last_error() says why. */
struct dpdk_port *dpdk_port_create(const struct port_config *config, struct port_list *list);
/* How much of DPDK's memory the buffers of one port take. */
uint64_t dpdk_buffer_bytes(const struct port_config *config, unsigned configured_mtu);
/* Configure a port that has its id, and start it. Call it under eal_lock(). */
int dpdk_port_start(struct dpdk_port *port);

/* queue.c: these are members of struct port_ops. */
unsigned dpdk_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n);
unsigned dpdk_queue_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n);
bool dpdk_queue_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n);
bool dpdk_queue_flush(struct port_queue *base);
void dpdk_queue_detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX]);

/* flows.c */
struct flow_source {
	uint8_t ip[16]; /* An IPv4 address is in the first four bytes. */
	uint16_t udp_port;
};

/*
 * Steer the endpoint's frames to the queues of their lcores, and log a warning if the port cannot. An isolated port
 * gets nothing that no rule names, so there it is an error if the port takes no rule at all.
 */
int flows_open(struct dpdk_port *port, bool isolated);
/* Steer one source's frames to @p lcore, whatever other rules say. @return NULL on failure, with til_last_error(). */
struct rte_flow *flows_steer_source(const struct dpdk_port *port, const struct flow_source *source, uint16_t lcore);
void flows_remove(const struct dpdk_port *port, struct rte_flow *flow);

/* strays.c */
int strays_open(struct dpdk_port *port);
/* A member of struct port_ops. */
void strays_note(struct port_queue *queue, const struct til_frame *frame);
/* On the control thread: add rules for the sources that lcores have noted. */
void strays_steer(struct dpdk_port *port);

#endif
