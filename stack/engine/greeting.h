/*
 * How two endpoints of one user in one network namespace find each other: an abstract socket named after the
 * endpoint's address, which no file stands for, and one message each way. The socket then stays open and silent, so
 * that each end learns of the other's death.
 */
#ifndef TILLITE_ENGINE_GREETING_H
#define TILLITE_ENGINE_GREETING_H

#include <tillite/address.h>

enum {
	GREETING_NAME_MAX = 48
};

enum greeting_kind {
	GREETING_HELLO,   /* With the sender's doorbells. */
	GREETING_WELCOME, /* With the sender's doorbells and the link's memory. */
	GREETING_BUSY,    /* A link between the two is being made or removed: look again soon. */
	GREETING_REFUSED, /* With the reason. */
};

struct greeting {
	uint32_t version;
	uint32_t kind;
	uint32_t lcores;
	int32_t pid;
	struct til_address address;
	char name[GREETING_NAME_MAX];
	char reason[190];
};

/* -1 where there is none. */
struct greeting_files {
	int bells;
	int memory;
};

/* Each returns a socket or a negative errno, with no sentence. Another user's process counts as absent. */
int greeting_listen(const struct til_address *address);
int greeting_connect(const struct til_address *address);
int greeting_accept(int listener);

int greeting_send(int socket, const struct greeting *greeting, struct greeting_files files);
/* @retval -EPROTO It comes from another release. Close @p files whatever the result. */
int greeting_receive(int socket, struct greeting *greeting, struct greeting_files *files);
void greeting_close_files(struct greeting_files *files);

#endif
