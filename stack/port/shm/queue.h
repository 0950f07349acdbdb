/*
 * The data path of the shared-memory port: one lcore's queue over all of its links.
 *
 * Polling 64 rings in every pass would slow each request. So only hot links, which have carried a frame lately, are
 * polled every time, and the cold ones take turns.
 */
#ifndef TILLITE_PORT_SHM_QUEUE_H
#define TILLITE_PORT_SHM_QUEUE_H

#include "port/shm/link.h"

/* The masks have a bit for each link. */
struct shm_queue {
	struct port_queue base;
	uint64_t attached;
	uint64_t hot;
	uint64_t seen; /* Has had a frame since `hot` was last recomputed. */
	uint64_t lent; /* Has frames in the latest burst, which the next one releases. */
	unsigned bursts;
	unsigned first_hot; /* Where the next round over hot, and over cold, links starts. */
	unsigned first_cold;
	struct doorbell *doorbell;
	struct shm_view *views[TIL_MAX_LINKS];
};

void shm_queue_attach(struct shm_queue *queue, unsigned link, struct shm_view *view);
void shm_queue_detach(struct shm_queue *queue, unsigned link);

/* These are members of struct port_ops. */
unsigned shm_queue_receive(struct port_queue *base, struct til_frame *frames, uint8_t *links, unsigned n);
unsigned shm_queue_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n);
bool shm_queue_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n);
bool shm_queue_has_frames(struct port_queue *base, unsigned link);
bool shm_queue_bypasses_cache(const struct port_queue *base, unsigned link);

#endif
