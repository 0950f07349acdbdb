/* The links of the shared-memory port, from the handshake until the last lcore has let go of their memory. */
#ifndef TILLITE_PORT_SHM_PEERS_H
#define TILLITE_PORT_SHM_PEERS_H

#include "port/shm/handshake.h"
#include "port/shm/link.h"

enum {
	SHM_MAX_PENDING = 2 * TIL_MAX_LINKS
};

enum peer_state {
	PEER_FREE,       /* To CONNECTING when this end asks for a link, or to UP when it accepts one. */
	PEER_CONNECTING, /* To UP, or back to FREE. */
	PEER_UP,         /* To GONE when the peer's socket closes. */
	PEER_GONE        /* To FREE once `holders` is empty. */
};

struct peer {
	_Atomic enum peer_state state;
	_Atomic uint64_t holders; /* A bit for each lcore that uses the link, and so reads this struct unlocked. */
	int socket;
	struct handshake handshake; /* What the peer said of itself. */
	struct shm_link link;
};

/* Masks with a bit for each slot of a shared address. */
struct link_requests {
	uint64_t wanted;
	uint64_t refused;
	char reasons[TIL_MAX_SLOTS][192];
};

struct shm_port {
	struct port base;                 /* Its event_fd is an epoll set of the listener and the sockets below. */
	pthread_mutex_t lock;             /* For changing `peers`. */
	struct peer peers[TIL_MAX_LINKS]; /* By link number. */
	int pending[SHM_MAX_PENDING];     /* Accepted sockets whose request has not come yet. */
	unsigned next_pending;
	struct link_requests requests; /* Under `lock` too. */
};

/* Call peers_close() whatever the result. */
int peers_open(struct shm_port *port);
void peers_close(struct shm_port *port);

/* These are members of struct port_ops. */
int peers_connect(struct port *base, const struct local_peer *target, uint64_t timeout_ns);
int peers_service(struct port *base);
void requests_add(struct port *base, const struct til_address *peer);
bool requests_take_refusal(struct port *base, struct til_address *peer, char why[TIL_ERROR_MAX]);

/* Call these with the lock. A status of -EAGAIN means that the link is to be tried again soon. */
/* Ask for a link unless there is one. peers_service() takes the answer, and calls requests_conclude(). */
int peers_begin_link(struct shm_port *port, const struct til_address *address);
/* Begin the links that are wanted. @return Milliseconds until the next call is due, or -1. */
int requests_start(struct shm_port *port);
void requests_conclude(struct shm_port *port, const struct til_address *peer, int status);

#endif
