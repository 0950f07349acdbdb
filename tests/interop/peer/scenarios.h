#ifndef INTEROP_SCENARIOS_H
#define INTEROP_SCENARIOS_H

#include "peer.h"

enum {
	MEMORY_SIZE = 4 << 20
};

/* Both ends run on one architecture, and the same source. */
struct region {
	uint64_t address;
	uint32_t rkey;
	uint32_t scenario;
};

struct session {
	bool active;
	const char *address;
	uint16_t service;
	uint32_t scenario;
	struct terms terms;
	uint8_t *memory;
	struct region own, remote;
};

/* Up to the point where receives can be posted. */
void session_begin(struct session *session);
void session_establish(struct session *session);
/* The active end disconnects, and the passive one waits for that. */
void session_end(const struct session *session);

void run_transfers(struct session *session);

#endif
