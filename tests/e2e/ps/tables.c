#include "scenarios.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

static void sum_dense(struct til_ps *ps, const char *name, uint64_t length, int rounds)
{
	struct til_ps_table *table = open_table(ps, name, (struct til_ps_table_options){.length = length});
	int workers = til_ps_worker_count(ps), ranks = workers * (workers + 1) / 2;
	float *values = zeros(length, sizeof(float));

	for (int round = 1; round <= rounds; round++) {
		for (uint64_t i = 0; i < length; i++)
			values[i] = (float)(i % 97) * (float)(til_ps_rank(ps) + 1);
		OK(til_ps_push_pull(table, values, values));
		for (uint64_t i = 0; i < length; i++)
			EXPECT(values[i] == (float)(i % 97) * (float)(ranks * round));
	}
	free(values);
}

static void sum_rows(struct til_ps *ps)
{
	enum {
		IDS = 3000,
		DISTINCT = 1000,
		ROW = 5
	};
	struct til_ps_table *table =
	        open_table(ps, "rows", (struct til_ps_table_options){.row_length = ROW, .type = TIL_PS_INT64});
	static int64_t rows[IDS][ROW];
	static uint64_t ids[IDS];

	for (int64_t round = 1; round <= 5; round++) {
		for (int i = 0; i < IDS * ROW; i++) {
			ids[i / ROW] = (uint64_t)((i / ROW * 7 + til_ps_rank(ps)) % DISTINCT) << 33;
			rows[i / ROW][i % ROW] = (int64_t)ids[i / ROW] + i % ROW;
		}
		OK(til_ps_push_rows(table, ids, IDS, rows));
		OK(til_ps_pull_rows(table, ids, IDS, rows));
		for (int i = 0; i < IDS * ROW; i++)
			EXPECT(rows[i / ROW][i % ROW] ==
			       ((int64_t)ids[i / ROW] + i % ROW) * (IDS / DISTINCT) * til_ps_worker_count(ps) * round);
	}
}

void exact_sums(void)
{
	struct til_ps *ps = join(0);

	sum_dense(ps, "small", 16, 50);
	sum_dense(ps, "medium", 2000, 10);
	sum_dense(ps, "large", 300001, 5);
	sum_rows(ps);
	EXPECT(til_ps_latency(ps)->count == 75);
	OK(til_ps_close(ps));
}

static void sum_keys(struct til_ps *ps, const char *name, size_t count)
{
	struct til_ps_table_options options = {.row_length = 3, .type = TIL_PS_INT32};
	struct til_ps_table *table = open_table(ps, name, options);
	uint64_t *ids = zeros(count, sizeof(*ids));
	int32_t *rows = zeros(3 * count, sizeof(*rows));

	for (size_t i = 0; i < 3 * count; i++) {
		ids[i / 3] = (count - i / 3) << 40;
		rows[i] = (int32_t)i + 1;
	}
	OK(til_ps_push_rows(table, ids, count, rows));
	memset(rows, 0, 3 * count * sizeof(*rows));
	OK(til_ps_pull_rows(table, ids, count, rows));
	for (size_t i = 0; i < 3 * count; i++)
		EXPECT(rows[i] == ((int32_t)i + 1) * til_ps_worker_count(ps));
	free(ids);
	free(rows);
}

void key_counts(void)
{
	struct til_ps *ps = join(0);

	sum_keys(ps, "one", 1);
	sum_keys(ps, "hundred", 100);
	sum_keys(ps, "hundred-thousand", 100000);
	OK(til_ps_close(ps));
}

enum {
	THREADS = 4,
	THREAD_PUSHES = 500
};

static void *push_and_check(void *table)
{
	int64_t seen = 0;

	for (int i = 0; i < THREAD_PUSHES; i++) {
		struct til_ps_how how = {.size = sizeof(how), .priority = i % 3};
		struct til_ps_request *request;
		int64_t value = 1;

		if (i % 2) {
			OK(til_ps_push_pull(table, &value, &value));
		} else {
			OK(til_ps_start(table, TIL_PS_PUSH_PULL, &value, &value, &how, &request));
			OK(til_ps_wait(request));
		}
		EXPECT(value > seen);
		seen = value;
	}
	return NULL;
}

static struct til_ps_table *open_counter(struct til_ps *ps)
{
	struct til_ps_table_options options = {.length = 1, .type = TIL_PS_INT64, .consistency = TIL_PS_ASYNC};

	return open_table(ps, "counter", options);
}

static void expect_count_and_close(struct til_ps *ps, struct til_ps_table *counter, int64_t each)
{
	int64_t total;

	OK(til_ps_barrier(ps));
	OK(til_ps_pull(counter, &total));
	EXPECT(total == each * til_ps_worker_count(ps));
	OK(til_ps_close(ps));
}

void threads(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *counter = open_counter(ps);
	pthread_t pushers[THREADS];

	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&pushers[i], NULL, push_and_check, counter));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(pushers[i], NULL));
	expect_count_and_close(ps, counter, (int64_t)THREADS * THREAD_PUSHES);
}

enum {
	CHAINS = 20,
	LINKS = 2000
};

static atomic_int links_started, links_ended;

static void continue_chain(void *counter, int status)
{
	static const int64_t one = 1;
	struct til_ps_how how = {.size = sizeof(how), .done = continue_chain, .context = counter};

	OK(status);
	if (links_started++ < LINKS)
		OK(til_ps_start(counter, TIL_PS_PUSH, &one, NULL, &how, NULL));
	else
		links_ended++;
}

static bool chains_have_ended(void *context)
{
	(void)context;
	return links_ended == CHAINS;
}

void callbacks(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *counter = open_counter(ps);

	for (int i = 0; i < CHAINS; i++)
		continue_chain(counter, 0);
	OK(til_ps_wait_until(ps, chains_have_ended, NULL, TIL_NEVER));
	expect_count_and_close(ps, counter, LINKS);
}

static void raise_flag(void *flag, int status)
{
	OK(status);
	*(atomic_bool *)flag = true;
}

/* The application never calls back in, so only the library's own thread can finish these. */
void overlap(void)
{
	enum {
		LENGTH = 2 << 20
	};
	struct til_ps *ps = join(0);
	struct til_ps_table *large = open_table(ps, "large", (struct til_ps_table_options){.length = LENGTH});
	struct til_ps_table *counter = open_counter(ps);
	float *values = zeros(LENGTH, sizeof(float));
	int64_t one = 1;

	for (int round = 1; round <= 4; round++) {
		atomic_bool ended = false;
		struct til_ps_how how = {.size = sizeof(how), .done = raise_flag, .context = &ended};

		OK(til_ps_push(counter, &one));
		values[LENGTH - 1] = 1;
		if (round % 2)
			OK(til_ps_start(large, TIL_PS_PUSH_PULL, values, values, &how, NULL));
		for (int i = 0; round % 2 == 0 && i < 11; i++)
			OK(til_ps_start(counter, TIL_PS_PUSH, &one, NULL, i == 10 ? &how : NULL, NULL));
		while (!ended)
			usleep(200);
		EXPECT(round % 2 == 0 || (int)values[LENGTH - 1] == (round + 1) / 2 * til_ps_worker_count(ps));
	}
	free(values);
	expect_count_and_close(ps, counter, 4 + 2 * 11);
}

void beyond_4_gib(void)
{
	const uint64_t length = (UINT64_C(1) << 30) + 12345, stride = 1 << 18;
	struct til_ps *ps = join(0);
	struct til_ps_table_options options = {.length = length, .type = TIL_PS_INT32, .initial_mean = 1};
	struct til_ps_table *table = open_table(ps, "huge", options);
	int32_t *values = zeros(length, sizeof(int32_t));
	uint64_t wrong = 0;

	for (uint64_t i = 0; i < length; i += stride)
		values[i] = (int32_t)i;
	OK(til_ps_push_pull(table, values, values));
	for (uint64_t i = 0; i < length; i++)
		wrong += values[i] != (i % stride ? 0 : (int32_t)i) + 1;
	EXPECT(!wrong);
	free(values);
	OK(til_ps_close(ps));
}

void bad_arguments(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *dense = open_table(ps, "dense", (struct til_ps_table_options){.length = 2}), *other;
	struct til_ps_table *sparse = open_table(ps, "sparse", (struct til_ps_table_options){.row_length = 2});
	struct til_ps_table_options longer = {.size = sizeof(longer), .name = "dense", .length = 3};
	struct til_ps_how unsized = {.priority = 1};
	float values[3] = {1, 2};
	uint64_t id = 0;

	FAILS(til_ps_push(NULL, values), -EINVAL, "NULL");
	FAILS(til_ps_push(dense, NULL), -EINVAL, "NULL buffer");
	FAILS(til_ps_push(sparse, values), -EINVAL, "is sparse");
	FAILS(til_ps_pull_rows(dense, &id, 1, values), -EINVAL, "is dense");
	FAILS(til_ps_pull_rows(sparse, &id, SIZE_MAX, values), -EINVAL, "split it");
	FAILS(til_ps_push_pull(dense, values, values + 1), -EINVAL, "the same or apart");
	FAILS(til_ps_start(dense, 9, values, values, NULL, NULL), -EINVAL, "til_ps_operation");
	FAILS(til_ps_start(dense, TIL_PS_PUSH, values, NULL, &unsized, NULL), -EINVAL, "sizeof(struct til_ps_how)");
	FAILS(til_ps_table_open(ps, &longer, &other), -EEXIST, "dense");
	FAILS(til_ps_broadcast(ps, values, 4, 7, NULL, NULL), -EINVAL, "no worker 7");
	FAILS(til_ps_allgather(ps, values + 1, 8, values, NULL, NULL), -EINVAL, "their own place");
	FAILS(til_ps_send(ps, -1, "x", values, 4, NULL, NULL), -EINVAL, "no worker -1");
	FAILS(til_ps_call(ps, 5, 0, NULL, NULL, NULL, NULL), -EINVAL, "no server 5");
	FAILS(til_ps_handle(ps, 0, TIL_PS_IN_LOOP, NULL, NULL), -EINVAL, "not a server");
	FAILS(til_ps_register(ps, values, 8, TIL_PS_DEVICE_MEMORY, -1), -ENOTSUP, "verbs");
	EXPECT(til_ps_set_learning_rate(dense, -1) == -EINVAL);
	OK(til_ps_push_rows(sparse, NULL, 0, NULL));
	OK(til_ps_push_pull(dense, values, values));
	EXPECT(values[0] == 1 && values[1] == 2);
	OK(til_ps_close(ps));
}

void uneven_steps(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table_options options = {.length = 1};
	struct til_ps_table *strict = open_table(ps, "strict", options), *lenient;
	float one = 1, sum;

	options.flags = TIL_PS_CONTINUE_WITHOUT_LEAVERS;
	lenient = open_table(ps, "lenient", options);
	for (int step = 0; step < 10; step++) {
		OK(til_ps_push(strict, &one));
		OK(til_ps_push(lenient, &one));
	}
	if (til_ps_rank(ps) == 1) {
		FAILS(til_ps_push(strict, &one), -EPIPE,
		      "round 11 of table \"strict\" cannot close: worker 0 has left");
		OK(til_ps_push_pull(lenient, &one, &sum));
		EXPECT(sum == 21);
	}
	OK(til_ps_close(ps));
}

void early_finisher(void)
{
	struct til_ps *ps = join(0);
	struct til_ps_table *counter = open_counter(ps);
	int64_t one = 1, total = 0;

	/* Closing waits for requests that nobody else does. */
	for (int i = 0; i < 100; i++)
		OK(til_ps_start(counter, TIL_PS_PUSH, &one, NULL, NULL, NULL));
	if (til_ps_rank(ps) == 1) {
		while (til_ps_is_present(ps, TIL_PS_WORKER, 0))
			usleep(1000);
		OK(til_ps_push_pull(counter, &one, &total));
		EXPECT(total == 201);
	}
	OK(til_ps_close(ps));
}
