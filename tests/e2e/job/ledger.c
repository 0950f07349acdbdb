/*
 * A worker whose pushes can be audited after it has been killed. Each process has an ID and adds 1 to its own elements
 * of two async tables. It counts the pushes that it has begun, and those that were acknowledged, in a mapped file.
 *
 * usage: job-ledger FILE ID push|pull|audit
 *
 * "push" and "pull" run until SIGTERM, then close; SIGUSR1 makes them call til_ps_fail(). "audit" prints the least and
 * the greatest element of every ID in each table.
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
	ROWS = 100
};

struct entry {
	uint64_t begun;
	uint64_t acknowledged;
};

static volatile sig_atomic_t got_signal;
static struct til_ps *ps;
static struct til_ps_table *dense, *sparse;
static int32_t ones[LENGTH], values[LENGTH];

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

static void push(int id, volatile struct entry *entry)
{
	uint64_t ids[ROWS];

	name_rows(id, ids);
	for (int row = 0; row < ROWS; row++)
		values[row] = 1;
	entry->begun++;
	check(til_ps_push_rows(sparse, ids, ROWS, values));
	check(til_ps_push_pull(dense, ones, values));
	entry->acknowledged++;
	for (int i = id; i < LENGTH; i += IDS)
		if ((uint64_t)values[i] != entry->begun)
			check(til_fail(-1, "WRONG: %d after %llu pushes", values[i], (unsigned long long)entry->begun));
	check(til_ps_step(ps, NULL, 0));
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

static void audit(void)
{
	uint64_t ids[ROWS];

	check(til_ps_pull(dense, values));
	for (int id = 0; id < IDS; id++)
		print_range("dense", id, id, LENGTH, IDS);
	for (int id = 0; id < IDS; id++) {
		name_rows(id, ids);
		check(til_ps_pull_rows(sparse, ids, ROWS, values));
		print_range("sparse", id, 0, ROWS, 1);
	}
}

static struct til_ps_table *open_table(const char *name, uint64_t length, uint32_t row_length)
{
	struct til_ps_table_options options = {sizeof(options), name, length, row_length, TIL_PS_INT32, TIL_PS_ASYNC};
	struct til_ps_table *table = NULL;

	check(til_ps_table_open(ps, &options, &table));
	return table;
}

int main(int argc, char **argv)
{
	int id = argc == 4 ? (int)strtol(argv[2], NULL, 10) : IDS, fd = id < IDS ? open(argv[1], O_RDWR) : -1;
	volatile struct entry *entries = mmap(NULL, IDS * sizeof(*entries), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (entries == MAP_FAILED) {
		fputs("usage: job-ledger FILE ID push|pull|audit\n", stderr);
		return 2;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
	for (int i = id; i < LENGTH; i += IDS)
		ones[i] = 1;
	check(til_ps_open(NULL, &ps));
	dense = open_table("dense", LENGTH, 0);
	sparse = open_table("sparse", 0, 1);
	printf("worker %d is ready\n", til_ps_rank(ps));
	while (!got_signal && strcmp(argv[3], "audit") != 0) {
		if (strcmp(argv[3], "push") == 0)
			push(id, &entries[id]);
		else
			check(til_ps_pull(dense, values));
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
