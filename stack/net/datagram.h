/* Sending unreliable datagrams, for QP1 and for UD queue pairs. */
#ifndef TIL_NET_DATAGRAM_H
#define TIL_NET_DATAGRAM_H

#include "core/core.h"

struct til_datagram {
	struct til_address peer;
	uint32_t qp_num, source_qp_num;
	uint32_t qkey;
	uint32_t psn;
	uint32_t imm_data;
	uint32_t length;
	unsigned peer_lcore;
	unsigned spread; /* Picks among several links. */
	bool with_imm, solicited;
	bool unbatched;     /* See TIL_OWNER_UNBATCHED. */
	bool from_own_port; /* Its source port is the one that this endpoint receives on. */
	uint64_t expiry_ns; /* Set while it waits for a neighbour. */
};

/*
 * Copy a datagram into its link's queue, or into that of those waiting for a neighbour or a local link.
 * Returns 0, -ENETUNREACH, or -ENOBUFS if that queue already holds more than @backlog bytes.
 */
int til_datagram_send(struct til_stack *stack, const struct til_datagram *datagram, const void *payload,
                      uint32_t backlog);
/*
 * Send a management datagram to @peer's QP1, from the UDP source port that picks @peer_lcore. It waits a second or
 * so for its neighbour if it must. @attempt picks among several links, so count it up with each retry.
 * Returns 0, -ENETUNREACH when no link reaches the peer, or -ENOBUFS.
 */
int til_stack_send_mad(struct til_stack *stack, const struct til_address *peer, unsigned peer_lcore, unsigned attempt,
                       const uint8_t mad[TIL_MAD_SIZE]);

/* Send the datagrams whose next hop has been resolved, and drop those that are too old or for @unreachable. */
void til_datagrams_retry(struct til_stack *stack, const struct til_address *unreachable);
void til_datagrams_on_timer(struct til_timer *timer);

#endif
