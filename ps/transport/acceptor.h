/* The passive side of a channel, which a shard implements. */
#ifndef PS_ACCEPTOR_H
#define PS_ACCEPTOR_H

#include "transport/channel.h"

struct ps_accepted {
	const struct ps_channel_events *events; /* connected is not used. */
	til_sink_fn *written;                   /* Takes the peer's WRITEs, with their address. */
	void *context;
	uint8_t accept_data[16];
};

/* If either function fails, the connection is rejected and the peer is sent til_last_error(). */
struct ps_acceptor {
	void *context;
	/* Check a connection request. Returns 1 if it is urgent, 0 if it is bulk, or a negative errno. */
	int (*validate)(void *context, const void *request_data, size_t bytes);
	/* The acceptor owns @channel once this succeeds. */
	int (*accept)(void *context, const void *request_data, struct ps_channel *channel, uint32_t sink_rkey,
	              struct ps_accepted *accepted);
};

#endif
