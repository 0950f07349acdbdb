/* A DPDK port that leads off the host. The profiles differ only in how they find and prepare it. */
#ifndef TILLITE_ENGINE_WIRE_H
#define TILLITE_ENGINE_WIRE_H

#include "engine/eal.h"
#include "engine/packet_socket.h"
#include "engine/zero_copy.h"

#include <rte_ethdev.h>
#include <rte_spinlock.h>
#include <stdatomic.h>
#include <tillite/raw.h>

enum {
	FULL_LINK_MTU = 4200, /* Carries the largest RoCE packet, so no link uses more. */
	WIRE_BURST = TIL_RAW_BURST,
	WIRE_DESCRIPTORS = 1024
};

struct wire;

/* One lcore's use of a wire. */
struct wire_queue {
	_Alignas(RTE_CACHE_LINE_SIZE) struct rte_mempool *pool;
	uint16_t port;
	uint16_t index;
	bool receives;
	uint16_t tx_index;
	rte_spinlock_t *tx_lock; /* Only where lcores outnumber the port's queues. */
	rte_spinlock_t own_tx_lock;
	struct packet_socket socket;
	struct zero_copy *zero_copy;
	uint64_t refused;
	/* The first `unsent` hold frames that the port has yet to take; the rest, up to `held`, are blank. */
	unsigned unsent;
	unsigned held;
	struct rte_mbuf *tx[WIRE_BURST];
};

struct wire_setup {
	const struct til_settings *settings;
	const struct site *site;
	unsigned lcores;
	uint64_t planned_bytes; /* The buffers of the wires that have passed check(). */
};

/* All but check() run under eal_lock(). */
struct wire_driver {
	enum eal_mode mode;
	/* Refuse what cannot work, before DPDK starts. May be NULL. */
	int (*check)(struct wire *wire, const struct wire_setup *setup);
	/* Make the port exist, and set has_port. @retval -ENOENT The profile finds its own devices, and has no more. */
	int (*add)(struct wire *wire, const struct wire_setup *setup);
	/* NULL for rte_eth_dev_start(). */
	int (*start)(uint16_t port);
	/* Finish once the port runs. */
	int (*started)(struct wire *wire, const struct wire_setup *setup);
};

struct wire {
	char name[RTE_ETH_NAME_MAX_LEN]; /* Where there is a device, that of the interface whose carrier counts. */
	const struct til_interface *interface; /* NULL, like the device, for a port that the kernel does not know. */
	const struct til_device *device;
	bool has_port;
	uint16_t port;
	uint16_t port_mtu; /* To configure the port with; 0 leaves that to DPDK. */
	unsigned ring_frames;
	uint16_t rx_queues;
	bool uses_kernel_neighbours;
	bool gathers; /* It sends chains of mbufs by DMA. */
	atomic_bool up;
	_Atomic uint64_t missed;
	struct til_link_options link;
	unsigned queue_count;
	struct wire_queue *queues;
};

extern const struct wire_driver kernel_driver, mlx5_driver, custom_driver;

/* Describe the link, from the settings and from @p interface and @p device, which may be NULL. */
int wire_init(struct wire *wire, const struct wire_setup *setup, const struct til_interface *interface,
              const struct til_device *device);
/* What it will take of DPDK's memory. @p wire is NULL for a port that is yet to be found. */
uint64_t wire_buffer_bytes(const struct wire *wire, const struct wire_driver *driver, unsigned lcores);
/* Call these three under eal_lock(). Close it whatever the result. */
int wire_open(struct wire *wire, const struct wire_driver *driver, const struct wire_setup *setup);
/* Drop every frame that waits to leave. */
void wire_stop(struct wire *wire);
void wire_close(struct wire *wire);
bool wire_has_carrier(const struct wire *wire, const char *sysfs);

/* Send the endpoint's frames to the queues of their lcores. Says so if the port cannot. */
void wire_steer_to_lcores(const struct wire *wire, const struct wire_setup *setup);
/* Send every frame of the endpoint that no other rule takes to the first queue. */
int wire_steer_to_endpoint(const struct wire *wire, const struct wire_setup *setup);

/* Lend up to @p n blank buffers: none while earlier frames wait. */
unsigned wire_queue_claim(struct wire_queue *queue, struct til_frame *frames, unsigned n);
/* Both return whether frames still wait, for wire_queue_flush(). */
bool wire_queue_send(struct wire_queue *queue, const struct til_frame *frames, unsigned n);
bool wire_queue_flush(struct wire_queue *queue);
/* Drop the frames that wait. */
void wire_queue_discard(struct wire_queue *queue);

#endif
