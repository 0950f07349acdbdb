/*
 * How two endpoints in one network namespace set up a link. Each listens on an abstract Unix socket that is
 * named after its address. One message goes each way, carrying the descriptors of the shared memory. The
 * connection then stays open and silent, so that each end learns when the other dies.
 *
 * Between two users, the one that asks presents the key in the other's locator, and first checks that the socket
 * belongs to the user whom that locator names.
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
	char link_key[LINK_KEY_SIZE]; /* In a request: the receiver's. */
};

/* The descriptors that travel with a message; -1 for each that does not. */
struct handshake_fds {
	int doorbells;
	int memory;
};

/* Each returns a socket or a negative errno, and sets no error text. -EACCES means a process of the wrong user. */
int handshake_listen(const struct til_address *address);
int handshake_connect(const struct til_address *address, uid_t user);
int handshake_accept(const struct endpoint_config *endpoint);

/* Whether the process that sent @p request on an accepted socket may share memory with this one. */
bool handshake_is_entitled(const struct endpoint_config *endpoint, int socket, const struct handshake *request);

int handshake_send(int socket, const struct handshake *handshake, struct handshake_fds fds);
/* @retval -EPROTO It comes from another release. Close @p fds whatever the result. */
int handshake_receive(int socket, struct handshake *handshake, struct handshake_fds *fds);
void handshake_close_fds(struct handshake_fds *fds);

#endif
