/* An embedding table under Adagrad: training steps, growth with a checkpoint, and an endurance run. */
#include "systems/systems.h"
#include "workloads/workloads.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <tillite/attach.h>
#include <tillite/ps_checkpoint.h>
#include <unistd.h>

#define TABLE SMALL_SLOTS
#define EVICTING_TABLE (TABLE + 1)
#define NEW_TABLES 8
#define NEW_TABLE_BYTES (64 * MiB)
#define SCRAPE_GAP_US 10000
#define INITIAL 0.5f
#define LEARNING_RATE 0.125f
#define TOLERANCE 1e-5f
/* A row's bytes: an id, the values and Adagrad's sums. */
#define ROW_OWN_BYTES (sizeof(uint64_t) + 2 * ROW_LENGTH * sizeof(float))
#define IN_FLIGHT 2
#define AN_HOUR_NS (3600000 * MILLISECOND)

struct batch {
	_Alignas(64) float gradients[BATCH_IDS][ROW_LENGTH];
	float pulled[BATCH_IDS][ROW_LENGTH];
	uint64_t ids[BATCH_IDS];
	struct request request;
};

/* A row's gradients differ only in sign from column to column, so one number models how far all have moved. */
static struct model_row {
	float moved;
	float squares;
	float gradient; /* Of this step. */
} * model;

static struct batch batches[IN_FLIGHT];
static uint64_t row_count;
static unsigned table = TABLE;

static unsigned describe(struct til_ps_table_options *tables)
{
	small_tables(tables);
	tables[TABLE] = summing_table(0);
	tables[TABLE].row_length = ROW_LENGTH;
	tables[TABLE].initial_mean = INITIAL;
	tables[TABLE].optimizer = til_ps_optimizer_defaults(TIL_PS_ADAGRAD, LEARNING_RATE);
	row_count = node.bench_case->size / (node.is_short ? 10 : 1);
	return TABLE + 1;
}

static unsigned describe_with_eviction(struct til_ps_table_options *tables)
{
	describe(tables);
	tables[EVICTING_TABLE] = tables[TABLE];
	tables[EVICTING_TABLE].flags |= TIL_PS_EVICT;
	tables[EVICTING_TABLE].memory_limit = row_count / 10 * ROW_OWN_BYTES;
	return EVICTING_TABLE + 1;
}

static uint64_t id_of(uint64_t row)
{
	return row * UINT64_C(0xff51afd7ed558ccd);
}

static float sign_of(unsigned column)
{
	return column % 3 ? 1 : -1;
}

static void set_gradient(float *row, float gradient)
{
	for (unsigned column = 0; column < ROW_LENGTH; column++)
		row[column] = sign_of(column) * gradient;
}

static void check_row(const float *row, float moved)
{
	unsigned near = 0;

	for (unsigned column = 0; column < ROW_LENGTH; column++)
		near += fabsf(row[column] - INITIAL - sign_of(column) * moved) <= TOLERANCE;
	node.wrong += near != ROW_LENGTH;
}

static struct request *aim(struct batch *batch, enum til_ps_operation operation, size_t count)
{
	batch->request = (struct request){operation, table, batch->gradients, batch->pulled, batch->ids, count};
	return &batch->request;
}

/* Fill in the ids of up to one batch of rows, from *@next to @end, and advance *@next past them. */
static size_t name_rows(struct batch *batch, uint64_t *next, uint64_t end)
{
	size_t count = 0;

	while (count < BATCH_IDS && *next < end)
		batch->ids[count++] = id_of((*next)++);
	return count;
}

/* Training steps */

static void create_rows(void)
{
	model = node_alloc(row_count * sizeof(*model));
	for (uint64_t next = 0; next < row_count;)
		request_call(aim(batches, TIL_PS_PULL, name_rows(batches, &next, row_count)));
}

/* Zipf's law with exponent 1, by inverting its continuous form. */
static void draw_rows(uint32_t *rows)
{
	static unsigned short seed[3] = {1, 2, 3};
	double span = log(row_count + 1);
	float gradient = erand48(seed) < 0.5 ? -1 : 1;

	for (unsigned i = 0; i < BATCH_IDS; i++) {
		rows[i] = fmin(exp(erand48(seed) * span), row_count) - 1;
		__builtin_prefetch(&model[rows[i]]);
		batches->ids[i] = id_of(rows[i]);
		set_gradient(batches->gradients[i], gradient);
	}
}

static void check_and_follow(const uint32_t *rows)
{
	for (unsigned i = 0; i < BATCH_IDS; i++) {
		struct model_row *row = &model[rows[i]];

		check_row(batches->pulled[i], row->moved);
		row->moved = batches->pulled[i][1] - INITIAL; /* So that rounding does not add up. */
		row->gradient += batches->gradients[i][1];
	}
	for (unsigned i = 0; i < BATCH_IDS; i++) {
		struct model_row *row = &model[rows[i]];

		row->squares += row->gradient * row->gradient;
		row->moved -= LEARNING_RATE * row->gradient / sqrtf(row->squares);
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

		request_call(aim(batches, TIL_PS_PULL, BATCH_IDS));
		request_call(aim(batches, TIL_PS_PUSH, BATCH_IDS));
		elapsed += til_clock_ns() - began;
		keys += BATCH_IDS;
		check_and_follow(rows);
	} while (til_clock_ns() < end);
	node_metric("keys/s", "keys/s", keys * 1e9 / elapsed);
}

/* Tails under load: a sweep pushes to each row once and reads it back, under a stream of urgent requests. */

static struct {
	uint64_t next, end;
	float moved; /* Where each row should then be. */
} sweep;

static atomic_bool checkpoint_is_whole, sweep_is_over;

static bool keep_sweeping(void)
{
	bool busy = false;

	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++) {
		if (batch->request.id_count && !request_is_done(&batch->request)) {
			busy = true;
			continue;
		}
		for (size_t i = 0; i < batch->request.id_count; i++)
			check_row(batch->pulled[i], sweep.moved);
		if (aim(batch, TIL_PS_PUSH_PULL, name_rows(batch, &sweep.next, sweep.end))->id_count) {
			request_start(&batch->request);
			busy = true;
		}
	}
	return busy;
}

static void report_tail(const char *phase, const struct til_histogram *times)
{
	static const struct {
		const char *name;
		double quantile;
	} points[] = {{"p50", 0.5}, {"p99", 0.99}, {"p99.9", 0.999}, {"max", 1}};
	char name[32];

	for (unsigned i = 0; i < COUNT_OF(points); i++) {
		snprintf(name, sizeof(name), "%s-%s", phase, points[i].name);
		report_quantile(name, times, points[i].quantile);
	}
}

static void grow(void)
{
	double empty = process_memory(node.server_pid), per_row = 0;
	const struct til_histogram *times = NULL;
	uint64_t elapsed = 0;
	char name[32];

	sweep.moved = -LEARNING_RATE;
	for (sweep.end = row_count / 10; sweep.end <= row_count; sweep.end *= 10) {
		uint64_t began = til_clock_ns();

		times = small_open_loop(AN_HOUR_NS, keep_sweeping);
		elapsed += til_clock_ns() - began;
		per_row = (process_memory(node.server_pid) - empty) / sweep.end;
		snprintf(name, sizeof(name), "time/row-at-%gM", sweep.end / 1e6);
		node_metric(name, "ns", (double)elapsed / sweep.end);
		snprintf(name, sizeof(name), "memory/row-at-%gM", sweep.end / 1e6);
		node_metric(name, "bytes", per_row);
	}
	node_metric("memory/row-bytes", "ratio", per_row / ROW_OWN_BYTES);
	report_tail("growth", times);
}

static void *save(void *context)
{
	uint64_t began = til_clock_ns();

	node_check(til_ps_checkpoint_begin(tillite_handle()));
	node_check(til_ps_checkpoint_wait(tillite_handle()));
	*(double *)context = (til_clock_ns() - began) / 1e9;
	checkpoint_is_whole = true;
	return NULL;
}

static bool keep_sweeping_until_saved(void)
{
	if (checkpoint_is_whole)
		sweep.end = sweep.next;
	return keep_sweeping() || !checkpoint_is_whole;
}

/* After this sweep, each row has had @pushes gradients of 1. */
static void begin_sweep(unsigned pushes)
{
	sweep.next = 0;
	sweep.end = row_count;
	sweep.moved -= LEARNING_RATE / sqrtf(pushes);
}

static void *scrape(void *unused)
{
	struct til_process *processes, *server;
	int count = node_check(til_process_list(&processes));

	for (server = processes; server < processes + count && server->pid != node.server_pid;)
		server++;
	if (server == processes + count)
		node_die("the server's metrics cannot be found");
	for (struct til_figures *figures; !sweep_is_over; usleep(SCRAPE_GAP_US)) {
		node_check(til_figures_read(server, &figures));
		til_figures_free(figures);
	}
	free(processes);
	return unused;
}

static void *make_tables(void *unused)
{
	for (unsigned i = 0; i < NEW_TABLES && !sweep_is_over; i++) {
		struct til_ps_table_options options = summing_table(NEW_TABLE_BYTES / sizeof(float));
		struct til_ps_table *made;
		char name[16];

		snprintf(name, sizeof(name), "new%u", i);
		options.name = name;
		node_check(til_ps_table_open(tillite_handle(), &options, &made));
	}
	return unused;
}

static void sweep_beside(const char *phase, void *(*load)(void *unused))
{
	pthread_t thread;

	sweep_is_over = false;
	if (pthread_create(&thread, NULL, load, NULL))
		node_die("cannot start a thread");
	report_tail(phase, small_open_loop(AN_HOUR_NS, keep_sweeping));
	sweep_is_over = true;
	pthread_join(thread, NULL);
}

static void sweep_untimed(uint64_t end)
{
	sweep.end = end;
	small_open_loop(AN_HOUR_NS, keep_sweeping);
}

/* The table holds fewer than a tenth of the rows, so once those are made, every new one evicts another. */
static void evict(void)
{
	table = EVICTING_TABLE;
	sweep.next = 0;
	sweep.moved = -LEARNING_RATE;
	sweep_untimed(row_count / 10);
	sweep.end = row_count / 2;
	report_tail("eviction", small_open_loop(AN_HOUR_NS, keep_sweeping));
}

static void measure_growth(uint64_t duration_ns)
{
	pthread_t saver;
	double seconds;

	(void)duration_ns;
	for (struct batch *batch = batches; batch < batches + IN_FLIGHT; batch++)
		for (unsigned i = 0; i < BATCH_IDS; i++)
			set_gradient(batch->gradients[i], 1);
	grow();
	begin_sweep(2);
	report_tail("steady", small_open_loop(AN_HOUR_NS, keep_sweeping));
	begin_sweep(3);
	sweep_beside("scrape", scrape);
	begin_sweep(4);
	if (pthread_create(&saver, NULL, save, &seconds))
		node_die("cannot start a thread");
	report_tail("checkpoint", small_open_loop(AN_HOUR_NS, keep_sweeping_until_saved));
	pthread_join(saver, NULL);
	node_metric("checkpoint-time", "s", seconds);
	sweep_untimed(row_count);
	begin_sweep(5);
	sweep_beside("new-table", make_tables);
	evict();
}

/* Endurance: many requests for one row each, during which neither process's memory may grow. */

static void request_single_rows(uint64_t count)
{
	struct request requests[SMALL_SLOTS];

	for (uint64_t n = 0; n < count + SMALL_SLOTS; n++) {
		unsigned slot = n % SMALL_SLOTS;

		if (n >= SMALL_SLOTS) {
			request_wait(&requests[slot]);
			check_row(batches->pulled[slot], 0);
			batches->pulled[slot][0] = 0;
		}
		if (n >= count)
			continue;
		batches->ids[slot] = id_of(n % BATCH_IDS);
		requests[slot] = (struct request){n / SMALL_SLOTS % 8 ? TIL_PS_PULL : TIL_PS_PUSH_PULL,
		                                  TABLE,
		                                  batches->gradients[slot],
		                                  batches->pulled[slot],
		                                  &batches->ids[slot],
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

const struct workload sparse_workload = {describe, create_rows, measure_steps};
const struct workload growth_workload = {describe_with_eviction, .round = measure_growth, .uses_urgent = true};
const struct workload endurance_workload = {describe, .round = measure_endurance};
