/* Memory that the wires' devices read where it lies. */
#ifndef TILLITE_ENGINE_ZERO_COPY_H
#define TILLITE_ENGINE_ZERO_COPY_H

#include <rte_mbuf.h>
#include <stdatomic.h>
#include <tillite/engine.h>
#include <tillite/stack.h>

/* Each takes one of the 128 segment lists that DPDK has for all its memory. */
enum {
	ZERO_COPY_REGIONS = 32
};

struct zero_copy_region {
	_Atomic uintptr_t start;
	_Atomic uintptr_t end; /* 0 once no new frame may use it. */
	const void *address;   /* As its owner gave it, before rounding. */
	size_t mapped_bytes;   /* Not 0 while the devices can read it. */
	/* For each lcore, one more than the mbufs that point into it. */
	struct zero_copy_users {
		_Alignas(RTE_CACHE_LINE_SIZE) struct rte_mbuf_ext_shared_info mbufs;
	} * users;
};

struct zero_copy {
	atomic_uint count;
	struct zero_copy_region regions[ZERO_COPY_REGIONS];
};

/* The stack's question; @p context is the lcore. */
bool zero_copy_reads_in_place(void *context, const void *payload, size_t length);
/* Make @p head, which holds the headers of @p frame and its ICRC, into the whole frame. */
void zero_copy_chain(struct zero_copy *memory, unsigned lcore, struct rte_mbuf *head, const struct til_frame *frame);
/* Under eal_lock(), once the wires have stopped but before they close. */
void zero_copy_close(struct til_engine *engine);

#endif
