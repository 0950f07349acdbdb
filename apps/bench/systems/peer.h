/*
 * The parameter server used over TCP, ZeroMQ and the raw link: tillite's tables and kernels under a minimal protocol.
 */
#ifndef BENCH_PEER_H
#define BENCH_PEER_H

#include "node.h"

#include <sys/uio.h>

#define PIPELINE_DEPTH 512

/* A request travels in pieces, so that the server sums one while the next is on its way. Replies keep their order. */
struct piece {
	uint8_t operation;
	uint8_t last;
	uint16_t table;
	uint32_t count; /* Elements of a dense table, or ids. */
	uint32_t at;
};

/* The worker's side: one connection's requests, from started to answered. */
struct pipeline {
	struct request *requests[PIPELINE_DEPTH];
	unsigned answered, sent, started;
	size_t next_element; /* Of the request being sent. */
	size_t bytes_received;
};

void pipeline_add(struct pipeline *pipeline, struct request *request);
/* The next piece to send, of at most @piece_bytes if it is dense. Its payload lasts until the request ends. */
bool pipeline_next_piece(struct pipeline *pipeline, size_t piece_bytes, struct piece *piece, struct iovec *payload);
/* Fill @places with the buffers of the replies still due, in order. Returns how many. */
unsigned pipeline_expected(const struct pipeline *pipeline, struct iovec *places, unsigned most);
/* Note that @bytes more of the replies have arrived where pipeline_expected() said. */
void pipeline_received(struct pipeline *pipeline, size_t bytes);

static inline bool pipeline_is_idle(const struct pipeline *pipeline)
{
	return pipeline->answered == pipeline->started;
}

/* A connection for each worker of the process, or else one for each priority that the workload uses. */
static inline unsigned peer_connection_count(void)
{
	return node.bench_case->workload->uses_urgent ? 2 : node_workers();
}

static inline unsigned peer_connection_of(const struct request *request)
{
	return node_workers() > 1 ? request->table % node_workers() : request->urgent;
}

/* The server's side */

void peer_create_tables(void);
size_t piece_payload_bytes(const struct piece *piece);
/* Returns the reply, often empty. It lasts until the next piece that touches the same values. */
struct iovec piece_apply(const struct piece *piece, const void *payload);

#endif
