/* A worker that pushes and pulls until its job ends, for tools to look at. Rank 1 is the slow one. */
#include <stdio.h>
#include <tillite/ps.h>
#include <unistd.h>

enum {
	LENGTH = 20000,
	ROWS = 10,
	ROW_LENGTH = 4
};

static int work(struct til_ps *ps)
{
	static float values[LENGTH], rows[ROWS * ROW_LENGTH];
	static const uint64_t ids[ROWS] = {1, 2, 3, 5, 8, 13, 21, 34, 55, 89};
	struct til_ps_table_options dense = {.size = sizeof(dense), .name = "weights", .length = LENGTH};
	struct til_ps_table_options sparse = {
	        .size = sizeof(sparse), .name = "odd \"name\\é", .row_length = ROW_LENGTH, .consistency = TIL_PS_ASYNC};
	struct til_ps_table *weights, *embedding;

	if (til_ps_table_open(ps, &dense, &weights) || til_ps_table_open(ps, &sparse, &embedding))
		return -1;
	for (unsigned step = 0;; step++) {
		if (til_ps_push_rows(embedding, ids, ROWS, rows) || til_ps_pull_rows(embedding, ids, ROWS, rows))
			return -1;
		usleep(til_ps_rank(ps) == 1 ? 30000 : 1000);
		if (til_ps_push(weights, values) || til_ps_pull(weights, values))
			return -1;
		if (step == 2)
			fprintf(stderr, "worker %d is steady\n", til_ps_rank(ps));
	}
}

int main(void)
{
	struct til_ps *ps = NULL;

	if (til_ps_open(NULL, &ps) == 0)
		work(ps);
	fprintf(stderr, "steady-worker: %s\n", til_last_error());
	if (ps)
		til_ps_close(ps);
	return 1;
}
