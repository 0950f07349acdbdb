/*
 * A worker that push-pulls one large sync table, and checks every sum. It stops after STEPS, or with 0 once FILE
 * exists.
 *
 * usage: bulk-worker LENGTH STEPS plain|registered [FILE]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps.h>
#include <unistd.h>

static struct til_ps *ps;

static void check(int status)
{
	if (status >= 0)
		return;
	fprintf(stderr, "bulk-worker: %s\n", til_last_error());
	if (ps) {
		til_ps_abort(ps, til_last_error());
		til_ps_close(ps);
	}
	exit(EXIT_FAILURE);
}

/* What the table holds after a step, for each unit that the workers supply. It stays small, so that sums are exact. */
static float level(size_t index, long step)
{
	return step ? (float)((index + (size_t)step * 7) % 1021) : 0;
}

static void make_step(struct til_ps_table *table, float *values, size_t length, long step)
{
	int own = til_ps_rank(ps) + 1, workers = til_ps_worker_count(ps), all = workers * (workers + 1) / 2;

	for (size_t i = 0; i < length; i++)
		values[i] = (float)own * (level(i, step) - level(i, step - 1));
	check(til_ps_push_pull(table, values, values));
	for (size_t i = 0; i < length; i++)
		if (values[i] != (float)all * level(i, step))
			check(til_fail(-1, "WRONG: element %zu is %g after step %ld", i, values[i], step));
}

int main(int argc, char **argv)
{
	if (argc < 4)
		check(til_fail(-1, "usage: bulk-worker LENGTH STEPS plain|registered [FILE]"));

	size_t length = strtoul(argv[1], NULL, 10);
	long steps = strtol(argv[2], NULL, 10);
	struct til_ps_table_options options = {.size = sizeof(options), .name = "bulk", .length = length};
	float *values = calloc(length, sizeof(*values));
	struct til_ps_table *table;

	setlinebuf(stdout);
	check(values ? til_ps_open(NULL, &ps) : til_fail(-1, "out of memory"));
	check(til_ps_table_open(ps, &options, &table));
	if (!strcmp(argv[3], "registered"))
		check(til_ps_register(ps, values, length * sizeof(*values), 0, -1));
	for (long step = 1; steps ? step <= steps : argc > 4 && access(argv[4], F_OK) != 0; step++) {
		make_step(table, values, length, step);
		printf("step %ld is exact\n", step);
	}

	struct til_ps *closing = ps;

	ps = NULL;
	check(til_ps_close(closing));
	free(values);
	return EXIT_SUCCESS;
}
