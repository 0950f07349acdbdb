/* The parameter server that the peers carry: tillite's own tables and kernels, under the least protocol possible. */
#ifndef BENCH_PEER_H
#define BENCH_PEER_H

#include "case.h"

#include <sys/uio.h>

#define LANE_DEPTH 512

/* A request travels in pieces, so that the server sums one while the next is on its way. Replies keep their order. */
struct piece {
	uint8_t operation;
	uint8_t last;
	uint16_t table;
	uint32_t count; /* Elements of a dense table, or ids. */
	uint32_t at;
};

/* The worker's side: one connection's requests, from started to answered. */
struct lane {
	struct request *requests[LANE_DEPTH];
	unsigned answered, sent, started;
	size_t next_element; /* Of the request being sent. */
	size_t bytes_received;
};

void lane_add(struct lane *lane, struct request *request);
/* The next piece to send, of at most @piece_bytes if it is dense. Its payload lasts until the request ends. */
bool lane_next_piece(struct lane *lane, size_t piece_bytes, struct piece *piece, struct iovec *payload);
/* Where the replies still due belong, in order. Returns how many places. */
unsigned lane_expected(const struct lane *lane, struct iovec *places, unsigned most);
/* That many more bytes are in their places. */
void lane_received(struct lane *lane, size_t bytes);

static inline bool lane_is_idle(const struct lane *lane)
{
	return lane->answered == lane->started;
}

/* The server's side */

void peer_create_tables(void);
size_t piece_payload_bytes(const struct piece *piece);
/* Returns the reply, often empty. It lasts until the next piece that touches the same values. */
struct iovec piece_apply(const struct piece *piece, const void *payload);

#endif
