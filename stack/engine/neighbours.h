/* Next hops from the kernel's routes and neighbours, for ports that leave ARP and neighbour discovery to it. */
#ifndef TILLITE_ENGINE_NEIGHBOURS_H
#define TILLITE_ENGINE_NEIGHBOURS_H

#include <pthread.h>
#include <tillite/engine.h>

enum {
	NEIGHBOUR_LOOKUPS = 256
};

struct neighbour_lookup {
	enum {
		LOOKUP_FREE,
		LOOKUP_ASKED,
		LOOKUP_PENDING,
		LOOKUP_ANSWERED
	} state;
	uint16_t lcore;
	uint16_t link;
	uint8_t ip[16];
	uint8_t next_hop[16];
	uint8_t mac[6];
	uint64_t give_up_ns;
};

struct neighbours {
	pthread_mutex_t lock; /* Never held across a system call. */
	struct neighbour_lookup lookups[NEIGHBOUR_LOOKUPS];
};

/* The stack's resolver; @p context is the lcore. If the table is full, the stack asks again later. */
void neighbours_ask(void *context, unsigned link, const uint8_t ip[16]);
/* On the control thread. @return Whether some answers are still to come. */
bool neighbours_look_up(struct til_engine *engine);
/* Give the lcore's stack its answers. */
void neighbours_deliver(struct til_lcore *lcore);

#endif
