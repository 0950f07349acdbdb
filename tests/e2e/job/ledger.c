/*
 * A worker whose pushes can be audited after it has been killed. Each process has an ID and adds 1 to its own elements
 * of two async tables. It counts the pushes that it has begun, and those that were acknowledged, in a mapped file.
 *
 * usage: job-ledger FILE ID push|pull|audit|train|train-without-steps [clocked]
 *
 * "clocked" adds a bounded-staleness table, and two sync tables that only the trainers push to. Those have IDs 0 and 1,
 * and begin their rounds in opposite orders.
 *
 * "audit" prints the least and the greatest element of every ID in each table. The others run until SIGTERM, then
 * close; SIGUSR1 makes them call til_ps_fail().
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tillite/ps_checkpoint.h>
#include <unistd.h>

enum {
	IDS = 512,
	LENGTH = IDS * 200,
	ROWS = 100,
	TRAINERS = 2
};

struct entry {
	uint64_t begun;
	uint64_t acknowledged;
};

static volatile sig_atomic_t got_signal;
static struct til_ps *ps;
static struct til_ps_table *dense, *sparse, *stale, *sync_dense, *sync_sparse;
static int32_t ones[LENGTH], row_ones[ROWS], values[LENGTH];

static void on_signal(int number)
{
	got_signal = number;
}

static void check(int status)
{
	if (status >= 0)
		return;
	printf("ledger: %s\n", til_last_error());
	til_ps_fail(ps, til_last_error());
	til_ps_close(ps);
	exit(EXIT_FAILURE);
}

static void name_rows(int id, uint64_t ids[ROWS])
{
	for (int row = 0; row < ROWS; row++)
		ids[row] = (uint64_t)id << 32 | (unsigned)row;
}

static void expect_elements(int first, int end, int stride, int64_t expected)
{
	for (int i = first; i < end; i += stride)
		if (values[i] != expected)
			check(til_fail(-1, "WRONG: element %d is %d, not %lld", i, values[i], (long long)expected));
}

static void push_dense(struct til_ps_table *table, int id, uint64_t count)
{
	check(til_ps_push_pull(table, ones, values));
	expect_elements(id, LENGTH, IDS, (int64_t)count);
}

static void push_rounds(int id, const uint64_t ids[ROWS], uint64_t count)
{
	struct til_ps_request *early = NULL;

	if (id == 0)
		check(til_ps_start_rows(sync_sparse, TIL_PS_PUSH, ids, ROWS, row_ones, NULL, NULL, &early));
	push_dense(sync_dense, id, count);
	check(early ? til_ps_wait(early) : til_ps_push_rows(sync_sparse, ids, ROWS, row_ones));
}

static void push(int id, const char *mode, volatile struct entry *entry)
{
	uint64_t ids[ROWS];

	name_rows(id, ids);
	entry->begun++;
	check(til_ps_push_rows(sparse, ids, ROWS, row_ones));
	push_dense(dense, id, entry->begun);
	if (stale)
		push_dense(stale, id, entry->begun);
	if (strcmp(mode, "push") != 0)
		push_rounds(id, ids, entry->begun);
	entry->acknowledged++;
	if (strcmp(mode, "train-without-steps") != 0)
		check(til_ps_step(ps, NULL, 0));
}

/* A trainer's elements lie on every shard, and are all equal after any one round. */
static void pull(void)
{
	uint64_t ids[ROWS];

	check(til_ps_pull(dense, values));
	if (!stale)
		return;
	check(til_ps_pull(stale, values));
	check(til_ps_pull(sync_dense, values));
	for (int id = 0; id < TRAINERS; id++)
		expect_elements(id, LENGTH, IDS, values[id]);
	name_rows(0, ids);
	check(til_ps_pull_rows(sync_sparse, ids, ROWS, values));
	expect_elements(0, ROWS, 1, values[0]);
}

static void print_range(const char *table, int id, int first, int end, int stride)
{
	int32_t least = values[first], most = least;

	for (int i = first; i < end; i += stride) {
		least = values[i] < least ? values[i] : least;
		most = values[i] > most ? values[i] : most;
	}
	printf("audit %s %d %d %d\n", table, id, least, most);
}

static void audit_dense(struct til_ps_table *table, const char *name)
{
	check(til_ps_pull(table, values));
	for (int id = 0; id < IDS; id++)
		print_range(name, id, id, LENGTH, IDS);
}

static void audit_sparse(struct til_ps_table *table, const char *name)
{
	uint64_t ids[ROWS];

	for (int id = 0; id < IDS; id++) {
		name_rows(id, ids);
		check(til_ps_pull_rows(table, ids, ROWS, values));
		print_range(name, id, 0, ROWS, 1);
	}
}

static void audit(void)
{
	audit_dense(dense, "dense");
	audit_sparse(sparse, "sparse");
	if (!stale)
		return;
	audit_dense(stale, "stale");
	audit_dense(sync_dense, "sync_dense");
	audit_sparse(sync_sparse, "sync_sparse");
}

static struct til_ps_table *open_table(const char *name, uint64_t length, enum til_ps_consistency consistency)
{
	struct til_ps_table_options options = {sizeof(options), name, length, !length, TIL_PS_INT32, consistency};
	struct til_ps_table *table = NULL;

	options.staleness = consistency == TIL_PS_STALE ? 2 : 0;
	options.flags = consistency == TIL_PS_SYNC ? TIL_PS_CONTINUE_WITHOUT_LEAVERS : 0;
	check(til_ps_table_open(ps, &options, &table));
	return table;
}

int main(int argc, char **argv)
{
	int id = argc >= 4 ? (int)strtol(argv[2], NULL, 10) : IDS, fd = id < IDS ? open(argv[1], O_RDWR) : -1;
	volatile struct entry *entries = mmap(NULL, IDS * sizeof(*entries), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (entries == MAP_FAILED) {
		fputs("usage: job-ledger FILE ID MODE [clocked]\n", stderr);
		return 2;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
	for (int i = id; i < LENGTH; i += IDS)
		ones[i] = 1;
	for (int row = 0; row < ROWS; row++)
		row_ones[row] = 1;
	check(til_ps_open(NULL, &ps));
	dense = open_table("dense", LENGTH, TIL_PS_ASYNC);
	sparse = open_table("sparse", 0, TIL_PS_ASYNC);
	if (argc > 4) {
		stale = open_table("stale", LENGTH, TIL_PS_STALE);
		sync_dense = open_table("sync_dense", LENGTH, TIL_PS_SYNC);
		sync_sparse = open_table("sync_sparse", 0, TIL_PS_SYNC);
	}
	printf("worker %d is ready\n", til_ps_rank(ps));
	while (!got_signal && strcmp(argv[3], "audit") != 0) {
		if (strcmp(argv[3], "pull") == 0)
			pull();
		else
			push(id, argv[3], &entries[id]);
		usleep(500);
	}
	if (!got_signal)
		audit();
	if (got_signal == SIGUSR1)
		check(til_fail(-1, "it was asked to fail"));
	struct til_ps *closing = ps;

	ps = NULL;
	check(til_ps_close(closing));
	return EXIT_SUCCESS;
}
