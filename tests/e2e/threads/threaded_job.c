/*
 * A node that uses every thread of the library at once, for ThreadSanitizer to watch.
 *
 *   threaded-job server       serves tables, and answers calls on the handler thread
 *   threaded-job worker STOP  checks its sums, step after step, until the file STOP exists
 *   threaded-job racy STOP    the same, but it reads a pull's result before the pull has ended
 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_call.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_checkpoint_files.h>
#include <tillite/ps_collective.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) EXPECT((call) == 0)

enum {
	LENGTH = 1 << 17,
	ROWS = 2048,
	ROW_LENGTH = 8,
	CHURNED_IDS = 16 * ROWS,
	DOUBLING_SERVICE = 1,
};

static struct til_ps *ps;
static struct til_ps_table *dense, *sparse, *churned;
static float ones[LENGTH];
static uint64_t ids[ROWS];
static atomic_bool stopping;
/* The attached state. It has no lock, as the library may ask for it only on the thread that steps. */
static uint64_t steps_ended;

static _Noreturn void fail(int line, const char *condition)
{
	fprintf(stderr, "line %d: %s does not hold; the last error: %s\n", line, condition, til_last_error());
	_exit(1);
}

static bool all_equal(const float *values, size_t count, uint64_t expected)
{
	for (size_t i = 0; i < count; i++)
		if (values[i] != (float)expected)
			return false;
	return true;
}

/* Every worker adds one to every value in each step. */
static uint64_t sum_after(uint64_t steps)
{
	return steps * (uint64_t)til_ps_worker_count(ps);
}

static int save_steps(void *unused, const void **state, size_t *bytes)
{
	(void)unused;
	*state = &steps_ended;
	*bytes = sizeof(steps_ended);
	return 0;
}

static void end_step(void)
{
	steps_ended++;
	OK(til_ps_step(ps, NULL, 0));
}

static void double_number(void *context, struct til_ps_incoming *call)
{
	uint64_t doubled = 2 * *(const uint64_t *)call->message.parts[0].data;

	(void)context;
	OK(til_ps_reply(call, &(struct til_ps_message){{{&doubled, sizeof(doubled)}}}, NULL, NULL));
}

static void *call_servers(void *unused)
{
	for (uint64_t number = 1, doubled = 0; til_ps_server_count(ps) && !stopping; number++) {
		struct til_ps_message message = {{{&number, sizeof(number)}}}, reply = {{{&doubled, sizeof(doubled)}}};
		struct til_ps_request *request;

		OK(til_ps_call(ps, 0, DOUBLING_SERVICE, &message, &reply, NULL, &request));
		OK(til_ps_wait(request));
		EXPECT(doubled == 2 * number);
		EXPECT(til_counter_read(&til_ps_latency(ps)->count) >= number);
		usleep(2000);
	}
	return unused;
}

/* Each row was assigned ones when it was made, and is saved once though removals renumber the rows. */
static void check_churned_rows(const struct til_ps_saved *saved)
{
	enum {
		BFLOAT16_ONE = 0x3f80
	};
	size_t count = til_ps_saved_tensor(saved, 0, 0)->shape[0];
	uint16_t *values = calloc(count * ROW_LENGTH + 1, sizeof(*values));
	uint64_t *saved_ids = calloc(count + 1, sizeof(*saved_ids));
	bool is_saved[CHURNED_IDS] = {0};

	EXPECT(values && saved_ids);
	OK(til_ps_saved_read(saved, 0, 0, values, count * ROW_LENGTH * sizeof(*values)));
	OK(til_ps_saved_read(saved, 0, 2, saved_ids, count * sizeof(*saved_ids)));
	for (size_t i = 0; i < count * ROW_LENGTH; i++)
		EXPECT(values[i] == BFLOAT16_ONE);
	for (size_t i = 0; i < count; i++) {
		EXPECT(saved_ids[i] < CHURNED_IDS && !is_saved[saved_ids[i]]);
		is_saved[saved_ids[i]] = true;
	}
	free(saved_ids);
	free(values);
}

/* With the values frozen at one step, a copy that a later push had touched would show as a wrong sum. */
static void check_newest_checkpoint(void)
{
	static float values[LENGTH];
	struct til_ps_saved *saved;

	OK(til_ps_saved_open(getenv("TILLITE_CHECKPOINT_DIR"), 0, &saved));
	const struct til_ps_saved_info *info = til_ps_saved_info(saved);

	/* In order of name: "churned", its counters, "dense", "sparse", and perhaps "temporary". */
	EXPECT(info->table_count == 4 || info->table_count == 5);
	check_churned_rows(saved);
	for (uint32_t table = 2; table < 4; table++) {
		size_t count = til_ps_saved_table(saved, table)->options->length ? LENGTH : ROWS * ROW_LENGTH;

		OK(til_ps_saved_read(saved, table, 0, values, count * sizeof(float)));
		EXPECT(all_equal(values, count, sum_after(info->step - 1))); /* The first step has no push. */
	}
	for (uint32_t rank = 0; rank < (uint32_t)til_ps_worker_count(ps); rank++) {
		uint64_t steps;

		OK(til_ps_saved_read_state(saved, rank, &steps, sizeof(steps)));
		EXPECT(steps == info->step);
	}
	fprintf(stderr, "checkpoint %llu is right%s\n", (unsigned long long)info->number,
	        til_ps_saved_parent(saved) ? ", as a delta" : "");
	til_ps_saved_close(saved);
}

static atomic_int checkpoints_running;

static void *take_checkpoint(void *unused)
{
	OK(til_ps_checkpoint_begin(ps));
	OK(til_ps_checkpoint_wait(ps));
	check_newest_checkpoint();
	checkpoints_running--;
	return unused;
}

static void *push_rows(void *expected)
{
	static float rows[ROWS * ROW_LENGTH];

	OK(til_ps_push_rows(sparse, ids, ROWS, ones));
	OK(til_ps_pull_rows(sparse, ids, ROWS, rows));
	EXPECT(all_equal(rows, (size_t)ROWS * ROW_LENGTH, *(const uint64_t *)expected));
	return NULL;
}

/* Rows are admitted, expire and are deleted, and now and then a table comes and goes, while checkpoints are written. */
static void churn(uint64_t step)
{
	static float rows[ROWS * ROW_LENGTH];
	struct til_ps_table_options options = {.size = sizeof(options), .name = "temporary", .row_length = ROW_LENGTH};
	struct til_ps_table *temporary;
	uint64_t window[ROWS], *listed;
	size_t count;

	for (uint64_t i = 0; i < ROWS; i++)
		window[i] = (step * ROWS / 4 + i) % CHURNED_IDS;
	OK(til_ps_push_rows(churned, window, ROWS, ones));
	OK(til_ps_read_rows(churned, window, ROWS, rows));
	OK(til_ps_delete_rows(churned, window, ROWS / 8));
	OK(til_ps_list_ids(churned, &listed, &count));
	free(listed);
	if (til_ps_rank(ps) != 1 || step % 8)
		return;
	OK(til_ps_table_open(ps, &options, &temporary));
	OK(til_ps_pull_rows(temporary, ids, ROWS, rows));
	OK(til_ps_table_drop(temporary));
}

static void note_done(void *done, int status)
{
	OK(status);
	atomic_store((atomic_bool *)done, true);
}

/* It waits outside the library, so that the progress thread must drive the loop when no other thread does. */
static void push_dense(uint64_t expected, bool racy)
{
	static float result[LENGTH];
	atomic_bool done = false;
	struct til_ps_how how = {.size = sizeof(how), .done = note_done, .context = &done};

	OK(til_ps_start(dense, TIL_PS_PUSH_PULL, ones, result, &how, NULL));
	for (; !atomic_load(&done); usleep(500))
		EXPECT(!racy || result[0] >= 0);
	EXPECT(all_equal(result, LENGTH, expected));
}

static bool any_worker(bool votes)
{
	struct til_ps_request *request;
	int32_t vote = votes;

	OK(til_ps_allreduce(ps, &vote, &vote, 1, TIL_PS_INT32, TIL_PS_REDUCE_MAX, NULL, &request));
	OK(til_ps_wait(request));
	return vote;
}

static void run_step(uint64_t step, bool racy)
{
	uint64_t expected = sum_after(step);
	pthread_t pusher;

	OK(pthread_create(&pusher, NULL, push_rows, &expected));
	push_dense(expected, racy);
	churn(step);
	OK(pthread_join(pusher, NULL));
	end_step();
}

/* Worker 0 keeps one checkpoint under way, and the job stops only between two, since each needs further steps. */
static void work(const char *stop_file, bool racy)
{
	struct til_ps_table_options whole = {.size = sizeof(whole), .name = "dense", .length = LENGTH};
	struct til_ps_table_options by_row = {.size = sizeof(by_row), .name = "sparse", .row_length = ROW_LENGTH};
	struct til_ps_table_options with_options = {
	        .size = sizeof(with_options),
	        .name = "churned",
	        .row_length = ROW_LENGTH,
	        .consistency = TIL_PS_ASYNC,
	        .optimizer.rule = TIL_PS_ASSIGN,
	        .storage = TIL_PS_STORE_BFLOAT16,
	        .admit_after = 2,
	        .expire_after = 6,
	};
	pthread_t caller, checkpointer = 0;

	for (size_t i = 0; i < LENGTH; i++)
		ones[i] = 1;
	for (uint64_t i = 0; i < ROWS; i++)
		ids[i] = i * 7919;
	OK(til_ps_table_open(ps, &whole, &dense));
	OK(til_ps_table_open(ps, &by_row, &sparse));
	OK(til_ps_table_open(ps, &with_options, &churned));
	OK(til_ps_attach(ps, save_steps, NULL));
	end_step();
	OK(pthread_create(&caller, NULL, call_servers, NULL));
	for (uint64_t step = 1; !stopping; step++) {
		run_step(step, racy);

		bool between_checkpoints = til_ps_rank(ps) == 0 && !checkpoints_running;

		if (between_checkpoints && checkpointer)
			OK(pthread_join(checkpointer, NULL));
		stopping = any_worker(between_checkpoints && access(stop_file, F_OK) == 0);
		if (between_checkpoints && !stopping) {
			checkpoints_running++;
			OK(pthread_create(&checkpointer, NULL, take_checkpoint, NULL));
		}
	}
	OK(pthread_join(caller, NULL));
}

int main(int argc, char **argv)
{
	bool serves = argc == 2 && !strcmp(argv[1], "server");
	struct til_ps_options options = {.size = sizeof(options), .roles = serves ? TIL_PS_SERVER : TIL_PS_WORKER};

	EXPECT(serves || argc == 3);
	OK(til_ps_open(&options, &ps));
	if (til_ps_server_rank(ps) == 0)
		OK(til_ps_handle(ps, DOUBLING_SERVICE, TIL_PS_ON_THREAD, double_number, NULL));
	if (serves)
		OK(til_ps_serve(ps, TIL_NEVER));
	else
		work(argv[2], !strcmp(argv[1], "racy"));
	OK(til_ps_close(ps));
	puts("finished");
	return 0;
}
