/*
 * A worker for tests of whole jobs. It counts in one table, where every value is known and checked, and trains
 * another, whose last bits it prints. It resumes from a checkpoint.
 *
 * usage: job-probe [--steps N] [--until FILE] [--async] [--save-at STEP] [--quit-at STEP] [--fork] [--jobs N]
 */
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_control.h>
#include <unistd.h>

enum {
	LENGTH = 20000,
	ROWS = 64
};

struct probe {
	long steps;
	long save_at;
	long quit_at;
	long jobs;
	const char *until;
	bool async;
	bool fork;
	struct til_settings *settings;
	struct til_ps *ps;
	struct til_ps_table *counts, *weights, *rows;
};

static float values[LENGTH], weights[LENGTH];

static void check(struct probe *probe, int status)
{
	if (status >= 0)
		return;
	fprintf(stderr, "probe: %s\n", til_last_error());
	til_ps_abort(probe->ps, til_last_error());
	til_ps_close(probe->ps);
	exit(EXIT_FAILURE);
}

static void open_tables(struct probe *probe)
{
	enum til_ps_consistency consistency = probe->async ? TIL_PS_ASYNC : TIL_PS_SYNC;
	struct til_ps_table_options counts = {
	        .size = sizeof(counts), .name = "counts", .length = LENGTH, .consistency = consistency};
	struct til_ps_table_options rows = {
	        .size = sizeof(rows), .name = "rows", .row_length = 1, .consistency = consistency};
	struct til_ps_table_options trained = counts;

	trained.name = "weights";
	trained.flags = probe->async ? 0 : TIL_PS_DETERMINISTIC;
	trained.initializer = TIL_PS_NORMAL;
	trained.initial_scale = 1;
	trained.optimizer = til_ps_optimizer_defaults(TIL_PS_ADAM, 0.01);
	check(probe, til_ps_table_open(probe->ps, &counts, &probe->counts));
	check(probe, til_ps_table_open(probe->ps, &rows, &probe->rows));
	check(probe, til_ps_table_open(probe->ps, &trained, &probe->weights));
}

/* Each worker adds 1 a step. Without rounds only its own steps are certain. */
static void check_counts(struct probe *probe, const char *table, int length, long steps)
{
	float expected = (float)(steps * til_ps_worker_count(probe->ps));

	for (int i = 0; i < length; i++)
		if (probe->async ? values[i] < (float)steps : values[i] != expected)
			check(probe, til_fail(-1, "WRONG: %s[%d] is %g after %ld steps", table, i, values[i], steps));
}

static void fill(int length, float value)
{
	for (int i = 0; i < length; i++)
		values[i] = value;
}

static void make_step(struct probe *probe, long step)
{
	uint64_t ids[ROWS];

	fill(LENGTH, 1);
	check(probe, til_ps_push_pull(probe->counts, values, values));
	check_counts(probe, "counts", LENGTH, step);
	for (int i = 0; i < ROWS; i++)
		ids[i] = (uint64_t)i << 40;
	fill(ROWS, 1);
	check(probe, til_ps_push_rows(probe->rows, ids, ROWS, values));
	check(probe, til_ps_pull_rows(probe->rows, ids, ROWS, values));
	check_counts(probe, "rows", ROWS, step);
	for (int i = 0; i < LENGTH; i++)
		values[i] = weights[i] - (float)((i + step) % 7) / (float)(3 + til_ps_rank(probe->ps));
	check(probe, til_ps_push_pull(probe->weights, values, weights));
	check(probe, til_ps_step(probe->ps, &step, sizeof(step)));
}

static unsigned long long hash_weights(void)
{
	unsigned long long hash = 0;

	for (size_t at = 0; at < sizeof(weights); at++)
		hash = hash * 1000003 + ((const unsigned char *)weights)[at];
	return hash;
}

static long resume(struct probe *probe)
{
	const void *position;
	long step = 0;

	if (til_ps_restored_position(probe->ps, &position) == sizeof(step))
		memcpy(&step, position, sizeof(step));
	check(probe, til_ps_pull(probe->counts, values));
	check_counts(probe, "counts", LENGTH, step);
	check(probe, til_ps_pull(probe->weights, weights));
	return step;
}

static void work(struct probe *probe)
{
	struct til_ps_options options = {.size = sizeof(options), .settings = probe->settings};

	check(probe, til_ps_open(&options, &probe->ps));
	int rank = til_ps_rank(probe->ps);

	/* As a data loader would: a child that outlives its parent. */
	if (probe->fork && !fork())
		_exit((int)sleep(100));
	open_tables(probe);
	long step = resume(probe);

	printf("worker %d of %d, with %d servers, starts at step %ld%s\n", rank, til_ps_worker_count(probe->ps),
	       til_ps_server_count(probe->ps), step, til_ps_is_replacement(probe->ps) ? " as a replacement" : "");
	while (probe->until ? access(probe->until, F_OK) != 0 : step < probe->steps) {
		make_step(probe, ++step);
		if (step == probe->save_at)
			check(probe, til_ps_checkpoint(probe->ps));
		if (step == probe->quit_at)
			exit(EXIT_SUCCESS);
	}
	struct til_ps *ps = probe->ps;

	probe->ps = NULL;
	check(probe, til_ps_close(ps));
	printf("worker %d ends at step %ld with weights %016llx\n", rank, step, hash_weights());
}

int main(int argc, char **argv)
{
	static struct probe probe = {.steps = 5, .jobs = 1};

	setvbuf(stdout, NULL, _IOLBF, 0);
	check(&probe, til_settings_load(&argc, argv, &probe.settings));
	for (int i = 1; i < argc; i++) {
		long *number = !strcmp(argv[i], "--steps")     ? &probe.steps
		               : !strcmp(argv[i], "--save-at") ? &probe.save_at
		               : !strcmp(argv[i], "--quit-at") ? &probe.quit_at
		               : !strcmp(argv[i], "--jobs")    ? &probe.jobs
		                                               : NULL;

		if (number && i + 1 < argc)
			*number = strtol(argv[++i], NULL, 10);
		else if (!strcmp(argv[i], "--until") && i + 1 < argc)
			probe.until = argv[++i];
		else if (!strcmp(argv[i], "--async"))
			probe.async = true;
		else if (!strcmp(argv[i], "--fork"))
			probe.fork = true;
		else
			check(&probe, til_settings_unknown_flag(argv[i], NULL));
	}
	for (long job = 0; job < probe.jobs; job++)
		work(&probe);
	til_settings_free(probe.settings);
	return EXIT_SUCCESS;
}
