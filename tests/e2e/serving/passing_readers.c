/* passing-readers COUNT: that many readers in turn pull from the table "rows". Every other one dies while it pulls. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_collective.h>
#include <tillite/ps_reader.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : give_up(#condition))

enum {
	IDS = 512,
	ROW_LENGTH = 100
};

static void give_up(const char *condition)
{
	fprintf(stderr, "failed: %s: %s\n", condition, til_last_error());
	_exit(1);
}

static void read_once(bool dies)
{
	static float rows[IDS][ROW_LENGTH];
	static uint64_t ids[IDS];
	struct til_ps_options options = {sizeof(options), .roles = TIL_PS_READER};
	struct til_ps_table *table;
	struct til_ps *ps;

	CHECK(til_ps_open(&options, &ps) == 0);
	CHECK(til_ps_table_find(ps, "rows", 0, &table) == 0);
	CHECK(til_ps_table_describe(table)->row_length == ROW_LENGTH);
	CHECK(til_ps_pull_rows(table, ids, IDS, rows) == 0);
	if (dies) {
		CHECK(til_ps_start_rows(table, TIL_PS_READ, ids, IDS, NULL, rows, NULL, NULL) == 0);
		raise(SIGKILL);
	}
	CHECK(til_ps_push_rows(table, ids, 1, rows) == -EPERM);
	CHECK(til_ps_barrier(ps) == -EPERM);
	CHECK(til_ps_checkpoint_begin(ps) == -EPERM);
	CHECK(til_ps_allreduce(ps, rows, rows, 1, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM, NULL, NULL) == -EPERM);
	til_ps_abort(ps, "this ends the reader alone");
	CHECK(til_ps_close(ps) == 0);
	_exit(0);
}

int main(int argc, char **argv)
{
	for (int reader = 0; argc == 2 && reader < atoi(argv[1]); reader++) {
		pid_t child = fork();
		int status;

		if (!child)
			read_once(reader % 2);
		CHECK(waitpid(child, &status, 0) == child);
		CHECK(status == (reader % 2 ? SIGKILL : 0));
	}
	return 0;
}
