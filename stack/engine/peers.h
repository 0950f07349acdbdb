/* An engine's `local` links, from the greeting until every lcore has let go of the memory. */
#ifndef TILLITE_ENGINE_PEERS_H
#define TILLITE_ENGINE_PEERS_H

#include "engine/greeting.h"
#include "engine/shm_link.h"

#include <pthread.h>

enum peer_state {
	PEER_FREE,
	PEER_CONNECTING,
	PEER_UP,
	PEER_GONE
};

/* Lcores read it without the lock while their bit is in `holders`. */
struct peer {
	_Atomic enum peer_state state;
	_Atomic uint64_t holders;
	int socket;
	struct greeting greeting;
	struct shm_link link;
};

struct peers {
	pthread_mutex_t lock;
	struct peer by_link[TIL_MAX_LINKS];
};

/* Any thread. @retval -ECONNREFUSED Nobody on this host has @p address. */
int peers_connect(struct til_engine *engine, const struct til_address *address, uint64_t timeout_ns);

/* For the control thread. Answering takes over @p socket, which is readable. */
void peers_answer(struct til_engine *engine, int socket);
void peers_hang_up(struct til_engine *engine, unsigned link);
/* Free the links that no lcore holds any more. @return Whether some are still held. */
bool peers_sweep(struct til_engine *engine);

unsigned peers_count(struct til_engine *engine);
/* No other thread is left. */
void peers_close(struct til_engine *engine);

#endif
