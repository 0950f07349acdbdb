/* Training steps on an embedding table, and an endurance run. */
#include "process.h"
#include "workloads/rows.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

/* A row's gradients differ only in sign from column to column, so two numbers model how far all have moved. */
static struct model_row {
	float moved;
	float mirror_moved; /* In the columns of the other sign, whose rounding differs and adds up. */
	float squares;
	float gradient; /* Of this step. */
} * model;

static struct batch batch;

/* Training steps */

static void create_rows(void)
{
	model = node_alloc(row_count() * sizeof(*model));
	for (uint64_t next = 0; next < row_count();)
		request_call(batch_request(&batch, TABLE, TIL_PS_PULL, name_rows(&batch, &next, row_count())));
}

/* Zipf's law with exponent 1, by inverting its continuous form. */
static void draw_rows(uint32_t *rows)
{
	static unsigned short seed[3] = {1, 2, 3};
	double span = log(row_count() + 1);
	float gradient = erand48(seed) < 0.5 ? -1 : 1;

	for (unsigned i = 0; i < BATCH_IDS; i++) {
		rows[i] = fmin(exp(erand48(seed) * span), row_count()) - 1;
		__builtin_prefetch(&model[rows[i]]);
		batch.ids[i] = id_of(rows[i]);
	}
	set_gradients(&batch, gradient);
}

static void check_and_follow(const uint32_t *rows)
{
	for (unsigned i = 0; i < BATCH_IDS; i++) {
		struct model_row *row = &model[rows[i]];

		check_columns(batch.pulled[i], row->moved, row->mirror_moved);
		row->moved = batch.pulled[i][1] - INITIAL; /* So that rounding does not add up. */
		row->mirror_moved = batch.pulled[i][0] - INITIAL;
		row->gradient += batch.gradients[i][1];
	}
	for (unsigned i = 0; i < BATCH_IDS; i++) {
		struct model_row *row = &model[rows[i]];

		row->squares += row->gradient * row->gradient;

		float step = LEARNING_RATE * row->gradient / sqrtf(row->squares);

		row->moved -= step;
		row->mirror_moved += step;
		row->gradient = 0;
	}
}

static void measure_steps(uint64_t duration_ns)
{
	uint64_t end = til_clock_ns() + duration_ns, elapsed = 0, keys = 0;
	uint32_t rows[BATCH_IDS];

	do {
		draw_rows(rows);

		uint64_t began = til_clock_ns();

		request_call(batch_request(&batch, TABLE, TIL_PS_PULL, BATCH_IDS));
		request_call(batch_request(&batch, TABLE, TIL_PS_PUSH, BATCH_IDS));
		elapsed += til_clock_ns() - began;
		keys += BATCH_IDS;
		check_and_follow(rows);
	} while (til_clock_ns() < end);
	node_metric("keys/s", "keys/s", keys * 1e9 / elapsed);
}

/* Endurance: many requests for one row each, during which neither process's memory may grow. */

static void request_single_rows(uint64_t count)
{
	struct request requests[SMALL_SLOTS];

	for (uint64_t n = 0; n < count + SMALL_SLOTS; n++) {
		unsigned slot = n % SMALL_SLOTS;

		if (n >= SMALL_SLOTS) {
			request_wait(&requests[slot]);
			check_row(batch.pulled[slot], 0);
			batch.pulled[slot][0] = 0;
		}
		if (n >= count)
			continue;
		batch.ids[slot] = id_of(n % BATCH_IDS);
		requests[slot] = (struct request){n / SMALL_SLOTS % 8 ? TIL_PS_PULL : TIL_PS_PUSH_PULL,
		                                  TABLE,
		                                  batch.gradients[slot],
		                                  batch.pulled[slot],
		                                  &batch.ids[slot],
		                                  1};
		request_start(&requests[slot]);
	}
}

static void measure_endurance(uint64_t duration_ns)
{
	uint64_t count = node.bench_case->size / (node.is_short ? 100 : 1);

	(void)duration_ns;
	request_single_rows(count / 100);

	double server = process_memory(node.server_pid), worker = process_memory(getpid());
	uint64_t began = til_clock_ns();

	request_single_rows(count);
	node_metric("requests/s", "requests/s", count * 1e9 / (til_clock_ns() - began));
	node_metric("server-growth", "MiB", (process_memory(node.server_pid) - server) / MiB);
	node_metric("worker-growth", "MiB", (process_memory(getpid()) - worker) / MiB);
}

const struct workload sparse_workload = {describe_rows, create_rows, measure_steps};
const struct workload endurance_workload = {describe_rows, .round = measure_endurance};
