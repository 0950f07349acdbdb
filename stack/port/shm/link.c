#include "port/shm/link.h"
#include "host/shared_memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
	SLOTS_BYTES = SHM_SLOTS * SHM_SLOT_BYTES
};

/* The memory that one end sends in: for each of its lcores, the slots and then a ring to each receiving lcore. */
struct direction {
	uint8_t *start;
	unsigned receivers;
};

static size_t sender_size(unsigned receivers)
{
	return SLOTS_BYTES + receivers * sizeof(struct shm_ring);
}

static uint8_t *slots_of(struct direction direction, unsigned sender)
{
	return direction.start + sender * sender_size(direction.receivers);
}

static struct shm_ring *ring_of(struct direction direction, unsigned sender, unsigned receiver)
{
	return (struct shm_ring *)(slots_of(direction, sender) + SLOTS_BYTES) + receiver;
}

size_t shm_link_size(unsigned lcores, unsigned peer_lcores)
{
	return lcores * sender_size(peer_lcores) + peer_lcores * sender_size(lcores);
}

static struct shm_view *create_view(const struct shm_link *link, enum shm_end end, unsigned lcore)
{
	struct direction out = {link->memory, link->peer_lcores}, in = {link->memory, link->lcores};
	size_t size = (sizeof(struct shm_view) + link->peer_lcores * sizeof(struct shm_pair) + 127) & ~(size_t)127;
	struct shm_view *view = aligned_alloc(128, size);

	if (!view)
		return NULL;
	if (end == SHM_ACCEPTOR)
		in.start = slots_of(out, link->lcores);
	if (end == SHM_CONNECTOR)
		out.start = slots_of(in, link->peer_lcores);
	memset(view, 0, size);
	view->slots = slots_of(out, lcore);
	view->pair_count = link->peer_lcores;
	view->is_loopback = end == SHM_LOOPBACK;
	view->was_accepted = end == SHM_ACCEPTOR;
	for (unsigned peer = 0; peer < link->peer_lcores; peer++)
		view->pairs[peer] = (struct shm_pair){
		        .in = ring_of(in, peer, lcore),
		        .in_slots = slots_of(in, peer),
		        .out = ring_of(out, lcore, peer),
		        .doorbell = &link->peer_doorbells[peer],
		};
	return view;
}

int shm_link_open(struct shm_link *link, enum shm_end end, unsigned lcores, unsigned peer_lcores, int memory_fd,
                  int peer_doorbells_fd)
{
	*link = (struct shm_link){
	        .size = shm_link_size(lcores, peer_lcores), .lcores = lcores, .peer_lcores = peer_lcores};
	if (!(link->memory = shared_memory_map(memory_fd, link->size)) ||
	    !(link->peer_doorbells = shared_memory_map(peer_doorbells_fd, peer_lcores * sizeof(struct doorbell)))) {
		shm_link_close(link);
		return -ENOMEM;
	}
	for (unsigned lcore = 0; lcore < lcores; lcore++) {
		if (!(link->views[lcore] = create_view(link, end, lcore))) {
			shm_link_close(link);
			return til_fail(-ENOMEM, "out of memory for a local link");
		}
	}
	return 0;
}

void shm_link_close(struct shm_link *link)
{
	for (unsigned lcore = 0; lcore < link->lcores; lcore++)
		free(link->views[lcore]);
	if (link->memory)
		munmap(link->memory, link->size);
	if (link->peer_doorbells)
		munmap(link->peer_doorbells, link->peer_lcores * sizeof(struct doorbell));
	*link = (struct shm_link){0};
}
