/*
 * simulated-round WORKERS SERVERS: print sim_ps_round()'s three results. It is a program of its own because the
 * simulator links the library statically, and tillite-bench must measure the shared one.
 */
#include "ps_round.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define SIMULATOR_BYTES ((size_t)2 << 30)
#define HUGEPAGE_BYTES ((size_t)2 << 20)

/* The simulator reads gigabytes at random, and on small pages spends a quarter of its time on TLB misses. */
static void put_heap_on_hugepages(void)
{
	mallopt(M_MMAP_MAX, 0);
	mallopt(M_TRIM_THRESHOLD, -1);

	void *room = aligned_alloc(HUGEPAGE_BYTES, SIMULATOR_BYTES);

	if (room)
		madvise(room, SIMULATOR_BYTES, MADV_HUGEPAGE);
	free(room);
}

int main(int argc, char **argv)
{
	long workers = argc == 3 ? strtol(argv[1], NULL, 10) : 0, servers = argc == 3 ? strtol(argv[2], NULL, 10) : 0;

	if (workers <= 0 || servers <= 0) {
		fprintf(stderr, "usage: simulated-round WORKERS SERVERS\n");
		return 2;
	}
	/* The simulated processes would take the user's settings. */
	clearenv();
	put_heap_on_hugepages();

	struct sim_round_result round = sim_ps_round((uint32_t)workers, (uint32_t)servers);

	printf("%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", round.round_ns, round.bound_ns, round.wrong);
	return 0;
}
