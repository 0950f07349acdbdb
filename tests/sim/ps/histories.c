/*
 * Seeded histories of concurrent pushes and pulls on a rough network, checked against each consistency mode.
 *
 * Worker w pushes only multiples of 2^(16 w), so each value that a pull returns spells out exactly how many of
 * every worker's pushes it holds.
 */
#include "requests.h"

#include <stdlib.h>

enum {
	MOST_WORKERS = 4,
	PUSHES = 6,
	IDS = 300,
	IDS_PER_REQUEST = 400,
	LANES = 3,
	DIGIT_BITS = 16
};

struct history;

/* A chain of requests, each started by the callback of the last. A worker runs several at once. */
struct lane {
	struct history *history;
	uint32_t rank;
	unsigned operation;
	uint32_t at_least[MOST_WORKERS]; /* The pushes of each worker that this pull must see. */
	size_t count;
	uint64_t ids[IDS_PER_REQUEST];
	int64_t *values;
};

struct history {
	struct sim_job *job;
	struct til_ps_table_options table;
	struct til_ps_table *tables[MOST_WORKERS];
	uint32_t started[MOST_WORKERS];
	uint32_t completed[MOST_WORKERS];
	uint16_t total[MOST_WORKERS][PUSHES + 1][IDS]; /* What a worker's first n pushes added to each id. */
	struct lane lanes[MOST_WORKERS][LANES];
	unsigned running;
	unsigned pulls_checked;
};

static uint64_t below(struct history *history, uint64_t limit)
{
	return sim_random(history->job->sim) % limit;
}

static bool is_sparse(const struct history *history)
{
	return !history->table.length;
}

/* Spread over all 64 bits, with both ends among them. */
static uint64_t id_of(unsigned index)
{
	return index == 1 ? UINT64_MAX : index * UINT64_C(0x9e3779b97f4a7c15);
}

static unsigned index_of(uint64_t id)
{
	return id == UINT64_MAX ? 1 : (unsigned)(id * UINT64_C(0xf1de83e19937733d));
}

static void check_value(const struct lane *lane, int64_t value, unsigned index)
{
	const struct history *history = lane->history;

	for (uint32_t rank = 0; rank < history->job->options.workers; rank++) {
		uint32_t at_most =
		        history->table.consistency == TIL_PS_SYNC ? lane->at_least[rank] : history->started[rank];
		unsigned seen = (uint16_t)((uint64_t)value >> DIGIT_BITS * rank);
		unsigned low = history->total[rank][lane->at_least[rank]][index],
		         high = history->total[rank][at_most][index];

		if (seen < low || seen > high)
			cr_assert_fail("worker %u saw %u of worker %u's updates, not %u to %u", lane->rank, seen, rank,
			               low, high);
	}
}

static void check_pull(struct lane *lane)
{
	struct history *history = lane->history;
	uint32_t row_length = history->table.row_length;

	history->pulls_checked++;
	for (uint64_t i = 0; i < history->table.length; i++)
		check_value(lane, lane->values[i], 0);
	for (size_t i = 0; is_sparse(history) && i < lane->count; i++) {
		const int64_t *row = lane->values + i * row_length;

		check_value(lane, row[0], index_of(lane->ids[i]));
		if (memcmp(row, row + 1, (row_length - 1) * sizeof(*row)) != 0)
			cr_assert_fail("a row is torn");
	}
}

static void note_push(struct lane *lane)
{
	struct history *history = lane->history;
	uint32_t push = history->started[lane->rank]++;
	uint16_t *total =
	        memcpy(history->total[lane->rank][push + 1], history->total[lane->rank][push], IDS * sizeof(*total));
	uint64_t values = is_sparse(history) ? lane->count * history->table.row_length : history->table.length;

	for (uint64_t i = 0; i < values; i++)
		lane->values[i] = INT64_C(1) << DIGIT_BITS * lane->rank;
	total[0] += !is_sparse(history);
	for (size_t i = 0; is_sparse(history) && i < lane->count; i++)
		total[index_of(lane->ids[i])]++;
}

/* The rows of the consistency table. */
static void note_promise(struct lane *lane)
{
	struct history *history = lane->history;
	uint32_t own = history->started[lane->rank], staleness = history->table.staleness;

	for (uint32_t rank = 0; rank < history->job->options.workers; rank++) {
		lane->at_least[rank] = history->completed[rank];
		if (history->table.consistency == TIL_PS_SYNC)
			lane->at_least[rank] = own;
		else if (history->table.consistency == TIL_PS_STALE && own > staleness + lane->at_least[rank])
			lane->at_least[rank] = own - staleness;
	}
	if (lane->operation == TIL_PS_PUSH_PULL)
		lane->at_least[lane->rank] = own;
}

static void on_done(void *context, int status);

static void start(struct lane *lane, unsigned operation)
{
	struct history *history = lane->history;
	struct til_ps_table *table = history->tables[lane->rank];
	/* A worker's pushes keep to one priority, so that they apply in order; its pulls overtake them at will. */
	int priority = (int)(operation & TIL_PS_PUSH ? lane->rank % 2 : below(history, 2));
	struct til_ps_how how = {.priority = priority, .done = on_done, .context = lane};

	lane->operation = operation;
	lane->count = below(history, 4) ? below(history, IDS_PER_REQUEST) : below(history, 3);
	for (size_t i = 0; i < lane->count; i++)
		lane->ids[i] = id_of((unsigned)below(history, IDS));
	if (operation & TIL_PS_PUSH)
		note_push(lane);
	note_promise(lane);
	history->running++;
	if (is_sparse(history))
		start_rows(table, operation, lane->ids, lane->count, lane->values, lane->values, &how);
	else
		start_dense(table, operation, lane->values, lane->values, &how);
}

static void start_another(struct lane *lane)
{
	struct history *history = lane->history;

	if (!below(history, 8))
		sim_freeze(history->job->workers[lane->rank]->node, below(history, 300) * SIM_US);
	if (history->started[lane->rank] < PUSHES)
		start(lane, 1 + (unsigned)below(history, 3));
}

static void on_done(void *context, int status)
{
	struct lane *lane = context;
	struct history *history = lane->history;

	if (status)
		cr_assert_fail("a request failed: %s", til_last_error());
	history->running--;
	if (lane->operation & TIL_PS_PULL)
		check_pull(lane);
	/* Sparse pushes on other shards may end out of order, so only a quiet moment says which have all ended. */
	if (lane->operation & TIL_PS_PUSH && ps_worker_running(worker_of(history->tables[lane->rank])) == 1)
		history->completed[lane->rank] = history->started[lane->rank];
	start_another(lane);
}

static bool is_quiet(void *context)
{
	return !((struct history *)context)->running;
}

static void choose_table(struct history *history, enum til_ps_consistency consistency, bool sparse)
{
	static const uint64_t lengths[] = {1, 24, 1020, 1021, 8192, 8193, 30000};

	history->table = (struct til_ps_table_options){
	        .length = sparse ? 0 : lengths[below(history, COUNT_OF(lengths))],
	        .row_length = sparse ? 1 + (uint32_t)below(history, 40) : 0,
	        .type = TIL_PS_INT64,
	        .consistency = consistency,
	        .staleness = consistency == TIL_PS_STALE ? (uint32_t)below(history, 3) : 0,
	        .flags = consistency == TIL_PS_SYNC && below(history, 2) ? TIL_PS_DETERMINISTIC : 0,
	};
	sim_job_open_table(history->job, &history->table, history->tables);
}

static void run_history(uint64_t seed, enum til_ps_consistency consistency, bool sparse)
{
	struct sim_job_options options = {
	        .workers = 1 + (uint32_t)(seed % MOST_WORKERS),
	        .servers = 1 + (uint32_t)(seed / MOST_WORKERS % 3),
	        .credits = seed % 5 ? 0 : 4,
	        .sim = {.seed = seed, .faults = ROUGH_NETWORK, .port.mtu = seed % 7 ? 4200 : 1500},
	};
	struct history *history = calloc(1, sizeof(*history));
	struct lane *lanes = &history->lanes[0][0];

	history->job = sim_job_create(&options);
	choose_table(history, consistency, sparse);
	for (uint32_t i = 0; i < options.workers * LANES; i++) {
		lanes[i] = (struct lane){history, i / LANES};
		lanes[i].values =
		        calloc(history->table.length + (size_t)IDS_PER_REQUEST * history->table.row_length, 8);
		start_another(&lanes[i]);
	}
	cr_assert(sim_run_until(history->job->sim, is_quiet, history, TIME_LIMIT), "the history hangs");

	/* Now every push is complete, so one more pull shows that none was lost or applied twice. */
	for (uint32_t rank = 0; rank < options.workers; rank++)
		history->completed[rank] = PUSHES;
	history->pulls_checked = 0;
	for (uint32_t i = 0; i < options.workers * LANES; i++)
		start(&lanes[i], TIL_PS_PULL);
	cr_assert(sim_run_until(history->job->sim, is_quiet, history, TIME_LIMIT), "the last pulls hang");
	cr_assert_eq(history->pulls_checked, options.workers * LANES);

	sim_job_destroy(history->job);
	for (uint32_t i = 0; i < options.workers * LANES; i++)
		free(lanes[i].values);
	free(history);
}

enum {
	RUNS = 60
};

Test(histories, a_sync_dense_pull_sees_exactly_the_callers_last_round)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_SYNC, false);
}

Test(histories, a_sync_sparse_pull_sees_exactly_the_callers_last_round)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_SYNC, true);
}

Test(histories, an_async_dense_pull_sees_every_completed_push)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_ASYNC, false);
}

Test(histories, an_async_sparse_pull_sees_every_completed_push_and_no_torn_row)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_ASYNC, true);
}

Test(histories, a_stale_dense_pull_sees_everyone_up_to_the_bound)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_STALE, false);
}

Test(histories, a_stale_sparse_pull_sees_everyone_up_to_the_bound)
{
	SIM_FOR_EACH_SEED(seed, RUNS)
	run_history(seed, TIL_PS_STALE, true);
}
