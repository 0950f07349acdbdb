/*
 * A channel: reliable, ordered SENDs and RDMA WRITEs on one connection. A worker needs nothing more, so it runs on
 * tillite's stack, on libibverbs, or against a shard in its own process. Only one thread at a time may use a transport
 * and its channels. Events are delivered only while the loop polls.
 */
#ifndef PS_CHANNEL_H
#define PS_CHANNEL_H

#include <tillite/verbs.h>

/* A SEND of at most this many bytes, header and body together, is copied during the call. */
#define PS_INLINE_MAX 256u
#define PS_HEADER_MAX 128u
#define PS_BUNDLE_MAX 2048u
/* The largest SEND, header and body together, and the largest WRITE. */
#define PS_SEND_MAX 8192u
#define PS_WRITE_MAX 65536u

struct ps_channel;
struct ps_transport;

/* A buffer that the peer may WRITE into. */
struct ps_window {
	uint64_t address;
	uint32_t rkey;
	void *handle;
};

struct ps_channel_events {
	/* @accept_data is the connection manager's private data. */
	void (*connected)(void *context, const void *accept_data, size_t bytes);
	/* Each SEND, whole or in pieces. Only data, length and the FIRST and LAST flags are set. */
	til_sink_fn *received;
	/* The operation with this cookie is acknowledged, and so are all before it. */
	void (*sent)(void *context, void *cookie);
	/* The last event. No memory is touched after it, and no more is reported as sent. */
	void (*closed)(void *context, const char *why);
};

/* Both return 0, or -EAGAIN when the caller must poll and try again. A NULL cookie asks for no event. */
struct ps_channel_ops {
	/* @header is always copied. Above PS_INLINE_MAX, @body must stay valid until `sent`, and needs a @cookie. */
	int (*send)(struct ps_channel *channel, const void *header, uint32_t header_bytes, const void *body,
	            uint32_t body_bytes, void *cookie);
	/* @cookie is not NULL. */
	int (*write)(struct ps_channel *channel, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
	             void *cookie);
	/* Let this channel's peer write to @data. */
	int (*open_window)(struct ps_channel *channel, void *data, uint64_t bytes, struct ps_window *window);
	/*
	 * Revoke the peer's access. With @filled, the caller's buffer holds the peer's data on return. Allowed on a
	 * closed channel.
	 */
	void (*close_window)(struct ps_channel *channel, struct ps_window *window, bool filled);
	/* Stop the channel at once, without a `closed` event. May be called from an event handler. */
	void (*stop)(struct ps_channel *channel);
	/* Stop and free the channel, which must have no open window. Must not be called from an event handler. */
	void (*destroy)(struct ps_channel *channel);
};

struct ps_channel {
	const struct ps_channel_ops *ops;
	/* The largest header that send() copies and sends as one packet, if there is no body. 0 disables bundling. */
	uint32_t bundle_max;
	uint32_t path_mtu; /* Of a channel that was accepted from the stack; otherwise 0. */
	/* The peer is in this process: a window's address is a pointer, and a WRITE's payload is the peer's memory. */
	bool is_direct;
};

/* Where one copy of a shard is. */
struct ps_shard_address {
	struct ps_transport *transport;
	struct til_address peer;
	uint16_t service;
	uint16_t lcore;
	const char *name; /* Names the shard's process in errors. It must outlive the worker. */
	uint32_t epoch;   /* Of that copy; see protocol/partition.h. */
};

struct ps_connect {
	struct til_address peer;
	uint16_t service;
	uint16_t peer_lcore;
	bool urgent;
	const void *request_data; /* Private data. A rejection's is text, which becomes part of the closed event. */
	uint32_t request_bytes;
	uint64_t timeout_ns;
	const struct ps_channel_events *events;
	void *context;
};

struct ps_transport_ops {
	int (*connect)(struct ps_transport *transport, const struct ps_connect *how, struct ps_channel **channel);
	/* Deliver events. Returns how many. */
	unsigned (*poll)(struct ps_transport *transport);
	/* As til_ps_register() and til_ps_unregister(). */
	int (*register_memory)(struct ps_transport *transport, void *address, size_t bytes, unsigned flags,
	                       int dmabuf_fd);
	int (*unregister_memory)(struct ps_transport *transport, void *address);
	/* Call it after destroying the transport's channels. */
	void (*destroy)(struct ps_transport *transport);
	/*
	 * Optional: prepare for @count SENDs to arrive on the transport's channels before the next poll. Credits do not
	 * bound them where a NIC acknowledges what the program has yet to consume. May be called from an event handler.
	 */
	void (*reserve_receives)(struct ps_transport *transport, uint64_t count);
};

struct ps_transport {
	const struct ps_transport_ops *ops;
};

#endif
