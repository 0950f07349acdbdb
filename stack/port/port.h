/*
 * What the engine sees of anything that moves frames. Each folder beside this file is a back end that implements it.
 *
 * A port has one queue for each lcore, and one or more links, which are what the stack numbers and sends on. A network
 * port is one device with one link. The shared-memory port has a link to each peer process.
 */
#ifndef TILLITE_PORT_PORT_H
#define TILLITE_PORT_PORT_H

#include "port/doorbell.h"
#include "port/endpoint_config.h"

#include <tillite/metrics.h>
#include <tillite/raw.h>

enum {
	PORT_BURST = TIL_RAW_BURST, /* The usual. */
	PORT_MAX_BURST = 64,
	PORT_NAME_MAX = 64,
	PORT_MAX_MTU = 4200, /* Carries the largest RoCE packet, so no link uses more. */
	PORT_MIN_FRAME = 60, /* Ethernet's, without the frame check sequence. */
	/* A frame that starts this far into a cache line has its payload at the start of the next one. */
	PORT_FRAME_OFFSET = 64 - TIL_RAW_ALIGNED_AT,
};

/* What a back end is given. It outlives the ports. */
struct port_config {
	const struct til_settings *settings;
	const struct endpoint_config *endpoint;
	unsigned lcores;
	struct doorbell *doorbells; /* One for each lcore, in shared memory. */
	int doorbells_fd;
	void (*on_link_change)(void *context); /* Any thread may call it. */
	void *context;
};

struct port_capabilities {
	uint32_t mtu;        /* The largest IP packet. */
	unsigned ring_depth; /* How many frames can wait in one receive ring. */
	unsigned rx_burst;   /* The most frames to ask for at once, up to PORT_MAX_BURST. */
	unsigned tx_burst;
	bool lossless;       /* A full link makes its sender wait, and rings the sender's doorbell when it has room. */
	bool zero_copy;      /* It can send payloads straight from registered memory. */
	bool wakes;          /* A frame can end an lcore's sleep, by the doorbell or through port_queue.wake_fd. */
	bool keeps_buffers;  /* A frame that was sent can still be read, until the next claim. */
	bool shares_buffers; /* The peer reads a frame in the very buffer that it was built in. */
};

/* Written only by the lcore, with til_counter_add(); read by any thread. */
struct port_traffic {
	uint64_t packets;
	uint64_t bytes;
};

/* Frames that a device has lost since it opened. */
struct port_drops {
	uint64_t rx_missed; /* The receive ring was full. */
	uint64_t rx_nombuf; /* No buffer was free. */
	uint64_t rx_errors; /* The device reported an error in place of the frame. */
	uint64_t tx_errors;
};

/* One lcore's use of a port. A back end's own queue starts with it. */
struct port_queue {
	_Alignas(64) const struct port_ops *ops;
	struct port *port;
	struct port_traffic rx;
	struct port_traffic tx;
	uint64_t tx_dropped;
	uint64_t rx_unexpected_ip_id; /* Frames whose ICRC was right only for an IPv4 ID that had to be worked out. */
	unsigned lcore;
	int wake_fd; /* Readable when frames wait; -1 if there is none. */
	/* Hints for the idle policy, from a port whose peers run on this host. */
	atomic_int peer_cpu;        /* Where the receiver of the latest frame last waited, or -1. */
	atomic_uint accepted_links; /* Links that the peer asked for, as workers do of a server. */
};

/* A back end's own port starts with it. */
struct port {
	const struct port_ops *ops;
	const struct port_config *config;
	char name[PORT_NAME_MAX];              /* With an interface, the kernel device whose carrier counts. */
	const struct til_interface *interface; /* NULL if the kernel does not know the port. */
	int numa_node;
	bool mtu_is_too_low; /* The kernel device's MTU has fallen below can.mtu. */
	bool failure_is_logged;
	struct port_capabilities can;
	struct til_link_options link_options; /* Addresses and routes. The engine adds what `can` says. */
	unsigned first_link;
	_Atomic uint64_t links_up; /* A mask, changed by port_set_link(). */
	int event_fd;              /* Readable when service() has work; -1 if there is none. */
	struct port_queue *queues[TIL_MAX_LCORES];
};

/* Calls on a queue come from the thread that drives its lcore, and never block. Those marked optional may be NULL. */
struct port_ops {
	/* Release the previous burst, and lend up to @p n frames, with the link of each. @return How many. */
	unsigned (*receive)(struct port_queue *queue, struct til_frame *frames, uint8_t *links, unsigned n);
	/* Lend up to @p n buffers of TIL_MAX_FRAME bytes to build frames in. @return How many; 0 if the link is full.
	 */
	unsigned (*claim)(struct port_queue *queue, unsigned link, struct til_frame *frames, unsigned n);
	/* Send the first @p n buffers of the latest claim. @return Whether some still wait, for flush() to send. */
	bool (*send)(struct port_queue *queue, unsigned link, const struct til_frame *frames, unsigned n);
	/* Optional if send() never leaves frames waiting. Returns as send() does. */
	bool (*flush)(struct port_queue *queue);

	/* Optional: the lcore starts to use a link, and may get its options changed. @return false if it has gone. */
	bool (*attach)(struct port_queue *queue, unsigned link, struct til_link_options *options);
	/* The lcore stops using a link that went down: drop what waits to be sent. It may replace the text @p why. */
	void (*detach)(struct port_queue *queue, unsigned link, char why[TIL_ERROR_MAX]);
	/* Of a lossless port: whether frames wait on @p link. If so, the next burst starts with them. */
	bool (*has_frames)(struct port_queue *queue, unsigned link);
	/* Of a port that shares buffers: whether to fill the link's next ones with non-temporal stores. */
	bool (*bypasses_cache)(const struct port_queue *queue, unsigned link);

	/* Of a zero-copy port. The first is til_link_options.reads_in_place, with the queue as its context. */
	bool (*reads_in_place)(void *queue, const void *payload, size_t length);
	/* Any thread. They act on all the ports that were opened together with this one. */
	int (*register_memory)(struct port *port, const void *address, size_t length);
	void (*deregister_memory)(struct port *port, const void *address);

	/* Optional, on the lcore: @p frame came to this queue but is another lcore's. Send its like there in future. */
	void (*steer)(struct port_queue *queue, const struct til_frame *frame);

	/*
	 * Optional, any thread: make a link to a process on this host.
	 * @retval -ECONNREFUSED None has that address.
	 * @retval -EACCES       One of another user than @p peer names has it.
	 */
	int (*connect)(struct port *port, const struct local_peer *peer, uint64_t timeout_ns);
	/* With connect(), for an endpoint that shares its address: have service() make a link to another slot. */
	void (*request_link)(struct port *port, const struct til_address *peer);
	/* Take the news that such a link cannot be made. @return false if there is none. */
	bool (*take_refusal)(struct port *port, struct til_address *peer, char why[TIL_ERROR_MAX]);
	/* With connect(): the address at the other end of a link that the calling lcore has attached. */
	const struct til_address *(*peer)(const struct port *port, unsigned link);
	/* Optional, any thread: find out, within a moment, the MTU of the path to a peer beyond a router. */
	void (*probe_path)(struct port *port, const struct til_address *peer);
	/* Optional, on the control thread: handle events. @return Milliseconds until the next call is due, or -1. */
	int (*service)(struct port *port);
	/* Of a network port without an interface, on the control thread. */
	bool (*has_carrier)(const struct port *port);
	/* Optional, any thread: why the port will never carry a frame again, and the cure; or NULL. */
	const char *(*failure)(const struct port *port);
	/* Of a port that is not lossless; any thread. */
	struct port_drops (*read_drops)(struct port *port);
	/* Free the port, even one that opened only in part. No other thread uses it any more. */
	void (*close)(struct port *port);
};

/* An engine's ports: the network ports, whose link is their index here, and then the shared-memory one. */
struct port_list {
	struct port *ports[TIL_MAX_PORTS + 1];
	unsigned count;
};

/* A back end's entry point. It appends its ports to @p list, and the caller closes them, last first, even on failure.
 */
typedef int port_open_fn(const struct port_config *config, struct port_list *list);

/*
 * For back ends: append a zeroed port of @p size bytes, with a zeroed queue of @p queue_size bytes for each lcore.
 * @return NULL if memory is short; til_last_error() says so.
 */
void *port_create(const struct port_config *config, struct port_list *list, const struct port_ops *ops, size_t size,
                  size_t queue_size);
void port_free(struct port *port);
/* Set a network port's name, MTU, addresses and VLAN. @p interface and @p device are NULL if the kernel has none. */
int port_describe(struct port *port, const struct til_interface *interface, const struct til_device *device);
/* Publish a link's state, and tell the lcores. */
void port_set_link(struct port *port, unsigned link, bool up);

static inline const char *port_failure(const struct port *port)
{
	return port->ops->failure ? port->ops->failure(port) : NULL;
}

static inline uint64_t link_bit(unsigned link)
{
	return UINT64_C(1) << link;
}

/* Pad a short frame with zeros, so that no old bytes of its buffer reach the wire. @return The length to send. */
static inline uint16_t port_pad(const struct til_frame *frame)
{
	if (frame->length >= PORT_MIN_FRAME)
		return frame->length;
	memset(frame->data + frame->length, 0, PORT_MIN_FRAME - frame->length);
	return PORT_MIN_FRAME;
}

#endif
