/* A fixed amount of steady work, whose instructions callgrind counts. It prints how many units that was. */
#include "in_memory.h"

#include <stdio.h>

static const struct work {
	const char *name;
	size_t length;
	unsigned depth;
	unsigned batches;
	unsigned units_per_request;
} works[] = {
        {"request-alone", 16, 1, 2048, 1},
        {"request-in-burst", 16, IN_MEMORY_DEPTH, 256, 1},
        {"packet", 256 * 1024, 1, 8, 2 * 256}, /* 1 MiB each way, in 4 KiB packets. */
};

int measured(struct in_memory *job, const struct work *work, struct in_memory_totals *totals);
__attribute__((noinline)) int measured(struct in_memory *job, const struct work *work, struct in_memory_totals *totals)
{
	return in_memory_run(job, work->batches, work->depth, totals) || totals->wrong;
}

int main(void)
{
	for (const struct work *work = works; work < works + sizeof(works) / sizeof(*works); work++) {
		struct in_memory_totals warm_up = {0}, totals = {0};
		struct in_memory *job;

		if (in_memory_create(1, work->length, false, &job) ||
		    in_memory_run(job, work->batches, work->depth, &warm_up) || measured(job, work, &totals)) {
			fprintf(stderr, "%s failed, with %ju wrong: %s\n", work->name, (uintmax_t)totals.wrong,
			        til_last_error());
			return 1;
		}
		printf("%s %ju\n", work->name, (uintmax_t)totals.requests * work->units_per_request);
		in_memory_destroy(job);
	}
	return 0;
}
