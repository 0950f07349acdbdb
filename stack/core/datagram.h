/* Sending unreliable datagrams, for QP1 and for UD queue pairs. */
#ifndef TIL_CORE_DATAGRAM_H
#define TIL_CORE_DATAGRAM_H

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
	uint64_t expiry_ns; /* Set while it waits for a neighbour. */
};

/*
 * Copy a datagram into its link's queue, or into that of those waiting for a neighbour.
 * Returns 0, -ENETUNREACH, or -ENOBUFS if that queue already holds more than @backlog bytes.
 */
int til_datagram_send(struct til_stack *stack, const struct til_datagram *datagram, const void *payload,
                      uint32_t backlog);
void til_datagrams_retry(struct til_stack *stack);
void til_datagrams_on_timer(struct til_timer *timer);

#endif
