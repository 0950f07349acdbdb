/* What a node needs of its ports. engine.c supplies it from an engine or a verbs device, and the simulator its own. */
#ifndef PS_ENDPOINT_H
#define PS_ENDPOINT_H

#include "worker/worker.h"

/* The functions get the node. Only `reach` is always there. */
struct ps_endpoint {
	void *owner;      /* For the functions' own use. */
	const char *card; /* These three are as tillite/engine.h describes them. */
	uint32_t ring_depth;
	uint64_t receive_bytes;
	uint32_t send_depth; /* Of each connection. A simulation of thousands saves memory with less than the most. */
	const struct ps_segment_ops *segments; /* NULL if the worker shares no memory with others. */

	/* NULL on the verbs transport, which has no stack. */
	struct til_stack *(*stack)(struct til_ps *ps, uint32_t lcore);
	/* As til_engine_reach(). */
	int (*reach)(struct til_ps *ps, const char *card, uint64_t timeout_ns, struct til_address *address);
	/* Both are NULL unless a port can send from registered memory without a copy. */
	int (*register_memory)(struct til_ps *ps, const void *address, size_t bytes);
	void (*deregister_memory)(struct til_ps *ps, const void *address);
	/* If it is set, no thread polls the loops, and it asks the owner to call ps_loop_step() for each. */
	void (*wake)(struct til_ps *ps);
	/* Destroy the stacks. No frame is sent afterwards. */
	void (*close)(struct til_ps *ps);
};

#endif
