/*
 * One of two workers in a sync job, on either transport. With --device it also uses memory that the CPU cannot touch.
 * With --absent it joins and never pushes, and with --overrun it pushes past the end of such memory.
 * With --backlog it is alone, and stops itself while a long answer arrives.
 * It prints a line for each part whose results were exact, and stops at the
 * first that was not.
 */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tillite/ps_collective.h>
#include <unistd.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define BOTH 3 /* Rank 0 supplies the pattern, and rank 1 twice that. */
#define LONGEST 700001
#define ROW_LENGTH 8

static struct til_ps *ps;
static float own, values[LONGEST], results[LONGEST];

static void require(bool holds, const char *condition, int line)
{
	if (holds)
		return;
	fprintf(stderr, "line %d: %s does not hold; the latest error is: %s\n", line, condition, til_last_error());
	if (ps) {
		til_ps_abort(ps, condition);
		til_ps_close(ps);
	}
	exit(1);
}

static void fill(float *array, size_t count, float scale)
{
	for (size_t i = 0; i < count; i++)
		array[i] = (float)(1 + i % 1021) * scale;
}

static bool holds(const float *array, size_t count, float scale)
{
	for (size_t i = 0; i < count; i++)
		if (array[i] != (float)(1 + i % 1021) * scale)
			return false;
	return true;
}

static struct til_ps_table *open_table(uint64_t length)
{
	static unsigned number;
	char name[32];
	struct til_ps_table_options options = {sizeof(options), name, length, length ? 0 : ROW_LENGTH};
	struct til_ps_table *table;

	snprintf(name, sizeof(name), "table%u", number++);
	REQUIRE(!til_ps_table_open(ps, &options, &table));
	return table;
}

/* Inline, one SEND, a bounced window, and more WRITEs than there are bounce buffers. */
static const size_t lengths[] = {1, 56, 57, 2036, 2041, 16384, 16385, LONGEST};

static void dense(void)
{
	for (unsigned i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
		struct til_ps_table *table = open_table(lengths[i]);

		fill(values, lengths[i], own);
		REQUIRE(!til_ps_push_pull(table, values, results) && holds(results, lengths[i], BOTH));
		REQUIRE(!til_ps_push_pull(table, values, values) && holds(values, lengths[i], 2 * BOTH));
	}
}

/* More answers at once than there are bounce buffers for windows, and in small ones, receive buffers. */
static void many_at_once(void)
{
	enum {
		WINDOWS = 24,
		WINDOW_LENGTH = 3000,
		SMALL = 600
	};
	struct til_ps_how urgent = {sizeof(urgent), .priority = 1};
	struct til_ps_table *wide = open_table(WINDOW_LENGTH), *narrow = open_table(16);
	struct til_ps_request *requests[SMALL];

	fill(values, WINDOW_LENGTH, own);
	REQUIRE(!til_ps_push(wide, values) && !til_ps_push(narrow, values));
	for (unsigned i = 0; i < WINDOWS; i++)
		REQUIRE(!til_ps_start(wide, TIL_PS_PULL, NULL, results + i * WINDOW_LENGTH, NULL, &requests[i]));
	for (unsigned i = 0; i < WINDOWS; i++)
		REQUIRE(!til_ps_wait(requests[i]) && holds(results + i * WINDOW_LENGTH, WINDOW_LENGTH, BOTH));
	for (unsigned i = 0; i < SMALL; i++)
		REQUIRE(!til_ps_start(narrow, TIL_PS_PULL, NULL, results + i * 16, &urgent, &requests[i]));
	for (unsigned i = 0; i < SMALL; i++)
		REQUIRE(!til_ps_wait(requests[i]) && holds(results + i * 16, 16, BOTH));
}

static void sparse(void)
{
	enum {
		DISTINCT = 3000
	};
	static uint64_t ids[2 * DISTINCT];
	struct til_ps_table *table = open_table(0);

	for (unsigned i = 0; i < 2 * DISTINCT; i++)
		ids[i] = i % DISTINCT * UINT64_C(0x9e3779b97f4a7c15);
	fill(values, DISTINCT * ROW_LENGTH, own);
	fill(values + DISTINCT * ROW_LENGTH, DISTINCT * ROW_LENGTH, own);
	REQUIRE(!til_ps_push_rows(table, ids, 2 * DISTINCT, values));
	REQUIRE(!til_ps_pull_rows(table, ids, DISTINCT, results) && holds(results, DISTINCT * ROW_LENGTH, 2 * BOTH));
}

static void key_counts(void)
{
	enum {
		MOST = 100000
	};
	static const size_t counts[] = {1, 100, MOST};
	static float rows[MOST * ROW_LENGTH];
	static uint64_t ids[MOST];

	for (unsigned i = 0; i < MOST; i++)
		ids[i] = (uint64_t)(MOST - i) << 40;
	for (unsigned i = 0; i < sizeof(counts) / sizeof(*counts); i++) {
		struct til_ps_table *table = open_table(0);

		fill(rows, counts[i] * ROW_LENGTH, own);
		REQUIRE(!til_ps_push_rows(table, ids, counts[i], rows));
		REQUIRE(!til_ps_pull_rows(table, ids, counts[i], rows) && holds(rows, counts[i] * ROW_LENGTH, BOTH));
	}
}

static void allreduce(void)
{
	struct til_ps_request *request;

	for (size_t count = 5; count < LONGEST; count *= 40) {
		fill(values, count, own);
		REQUIRE(!til_ps_allreduce(ps, values, values, count, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM, NULL,
		                          &request));
		REQUIRE(!til_ps_wait(request) && holds(values, count, BOTH));
	}
}

/*
 * Two views of the same pages. Tillite is given one, which is closed to the CPU once the NIC has pinned it, so any
 * touch kills the process. The other stands for the GPU's own access.
 */
static void device_memory(bool closed_to_cpu)
{
	static const size_t device_lengths[] = {4, 1000, 100000};
	size_t half = 100000, bytes = 2 * half * sizeof(float);
	int pages = memfd_create("device", 0);

	REQUIRE(!ftruncate(pages, bytes));

	float *device = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pages, 0);
	float *view = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pages, 0);

	REQUIRE(!til_ps_register(ps, device, bytes, closed_to_cpu ? TIL_PS_DEVICE_MEMORY : 0, -1));
	if (closed_to_cpu) {
		REQUIRE(til_ps_register(ps, device + 1, 8, 0, -1) == -EEXIST);
		REQUIRE(til_ps_register(ps, view, bytes, TIL_PS_DEVICE_MEMORY, pages) < 0 &&
		        strstr(til_last_error(), "dma-buf"));
		REQUIRE(!mprotect(device, bytes, PROT_NONE));
		REQUIRE(write(pages, device, 1) < 0 && errno == EFAULT);
	}
	for (unsigned i = 0; i < sizeof(device_lengths) / sizeof(*device_lengths); i++) {
		size_t length = device_lengths[i];
		struct til_ps_table *table = open_table(length);

		fill(view, length, own);
		REQUIRE(!til_ps_push(table, device));
		REQUIRE(!til_ps_pull(table, device + half) && holds(view + half, length, BOTH));
		REQUIRE(!til_ps_push_pull(table, device, device) && holds(view, length, 2 * BOTH));
	}
	REQUIRE(!til_ps_unregister(ps, device));
}

static void overrun_device_memory(void)
{
	float *device = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	REQUIRE(!til_ps_register(ps, device, 4096, TIL_PS_DEVICE_MEMORY, -1) && !mprotect(device, 4096, PROT_NONE));
	REQUIRE(!til_ps_push(open_table(2048), device));
}

/* The answer is some 750 SENDs, or 1,500 packets. */
static int leave_an_answer_unread(void)
{
	enum {
		ROWS = 750,
		LENGTH = 2000
	};
	static float rows[ROWS * LENGTH];
	static uint64_t ids[ROWS];
	struct til_ps_table_options options = {sizeof(options), "wide", 0, LENGTH};
	struct til_ps_request *request;
	struct til_ps_table *table;

	fill(values, LENGTH, 1);
	REQUIRE(!til_ps_table_open(ps, &options, &table) && !til_ps_push_rows(table, ids, 1, values));
	REQUIRE(!til_ps_start_rows(table, TIL_PS_PULL, ids, ROWS, NULL, rows, NULL, &request));
	raise(SIGSTOP);
	REQUIRE(!til_ps_wait(request));
	for (size_t row = 0; row < ROWS; row++)
		REQUIRE(holds(rows + row * LENGTH, LENGTH, 1));
	puts("backlog exact");
	return til_ps_close(ps) != 0;
}

static void registered(void)
{
	REQUIRE(!til_ps_register(ps, values, sizeof(values), 0, -1));
	REQUIRE(!til_ps_register(ps, results, sizeof(results), 0, -1));
	dense();
	REQUIRE(!til_ps_unregister(ps, values) && !til_ps_unregister(ps, results));
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} parts[] = {{"dense", dense},     {"many", many_at_once},   {"sparse", sparse},
	             {"keys", key_counts}, {"allreduce", allreduce}, {"registered", registered}};

	const char *mode = argc == 2 ? argv[1] : "";

	setlinebuf(stdout);
	REQUIRE(!til_ps_open(NULL, &ps));
	own = til_ps_rank(ps) + 1;
	if (!strcmp(mode, "--absent"))
		pause();
	if (!strcmp(mode, "--backlog"))
		return leave_an_answer_unread();
	if (!strcmp(mode, "--overrun"))
		overrun_device_memory();
	for (unsigned i = 0; i < sizeof(parts) / sizeof(*parts); i++) {
		parts[i].run();
		printf("%s exact\n", parts[i].name);
	}
	device_memory(!strcmp(mode, "--device"));
	puts("device exact");
	return til_ps_close(ps) != 0;
}
