/* A stack with an established connection to fuzz, a UD queue pair, and a bystander that must come to no harm. */
#ifndef FUZZ_FRAME_TARGET_H
#define FUZZ_FRAME_TARGET_H

#include "rc/qp.h"

#define REGION_SIZE 2048
#define QKEY 0x11111111

enum region {
	OPEN,
	READ_ONLY,
	SINK,
	FOREIGN,
	REGION_COUNT
};

enum setup {
	SELECTIVE = 1 << 0,
	WITH_RECEIVE_SINK = 1 << 1,
	IPV6 = 1 << 2,
	TAGGED = 1 << 3,
	WITH_SRQ = 1 << 4,
	FEW_READS = 1 << 5,
	NEAR_WRAP = 1 << 6,
	BUSY = 1 << 7, /* One request of each kind is in flight from the start. */
};

struct target {
	unsigned setup;
	uint64_t now_ns;
	struct til_stack *stack;
	struct til_link_options link;
	struct til_address peer, other_peer;
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_srq *srq;
	struct til_qp *qp, *ud, *bystander;
	uint8_t *memory[REGION_COUNT]; /* Each an allocation of its own, so that the sanitizer sees an overrun. */
	struct til_mr *regions[REGION_COUNT];
	uint64_t next_sink_address;
	unsigned bystander_messages;
};

void target_open(struct target *target, unsigned setup);
/* Reset the connection and make it again. */
void target_reconnect(struct target *target);
void target_replace_open_region(struct target *target);
/* Take the link down and bring it back. */
void target_flap(struct target *target);
/* Headers of a frame from @source to one of the target's queue pairs. */
void target_headers(const struct target *target, const struct til_address *source, uint32_t qp_num, bool marked,
                    struct til_template *headers);
void target_receive(struct target *target, const uint8_t *frame, size_t length);
/* Take up to @n frames, each of which must be valid, and all completions. */
void target_transmit(struct target *target, unsigned n);
/* Abort if anything came to harm. */
void target_close(struct target *target);

#endif
