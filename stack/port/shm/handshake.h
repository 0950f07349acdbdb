/*
 * How two endpoints of one user in one network namespace set up a link. Each listens on an abstract Unix socket that
 * is named after its address. One message goes each way, carrying the descriptors of the shared memory. The
 * connection then stays open and silent, so that each end learns when the other dies.
 */
#ifndef TILLITE_PORT_SHM_HANDSHAKE_H
#define TILLITE_PORT_SHM_HANDSHAKE_H

#include "port/endpoint_config.h"

enum handshake_kind {
	HANDSHAKE_REQUEST, /* With the sender's doorbells. */
	HANDSHAKE_ACCEPT,  /* With the sender's doorbells and the link's memory. */
	HANDSHAKE_BUSY,    /* A link between the two is being made or removed: try again soon. */
	HANDSHAKE_REFUSED, /* With the reason. */
};

struct handshake {
	uint32_t version;
	uint32_t kind;
	uint32_t lcores;
	int32_t pid;
	struct til_address address;
	char name[ENDPOINT_NAME_MAX];
	char reason[190];
};

/* The descriptors that travel with a message; -1 for each that does not. */
struct handshake_fds {
	int doorbells;
	int memory;
};

/*
 * Each returns a socket or a negative errno, and sets no error text.
 * Another user's process counts as absent.
 */
int handshake_listen(const struct til_address *address);
int handshake_connect(const struct til_address *address);
int handshake_accept(int listener);

int handshake_send(int socket, const struct handshake *handshake, struct handshake_fds fds);
/* @retval -EPROTO It comes from another release. Close @p fds whatever the result. */
int handshake_receive(int socket, struct handshake *handshake, struct handshake_fds *fds);
void handshake_close_fds(struct handshake_fds *fds);

#endif
