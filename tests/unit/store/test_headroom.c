/* Running out of memory, on a made-up /proc and /sys. */
#include "store/headroom.h"
#include "tables.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIB (UINT64_C(1) << 20)

static void set_up(void)
{
	make_scratch();
	ps_system_root = scratch;
}

TestSuite(headroom, .init = set_up, .fini = remove_scratch);

static void put(const char *name, const char *text)
{
	char *path = strdup(in_scratch(name));

	for (char *slash = path + strlen(scratch); (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = 0;
		mkdir(path, 0700);
	}

	FILE *file = fopen(in_scratch("new"), "w");

	cr_assert(file && fputs(text, file) >= 0 && !fclose(file) && !rename(in_scratch("new"), path));
	free(path);
}

Test(headroom, is_the_least_of_the_machine_and_every_control_group_above_the_process)
{
	cr_expect_gt(ps_memory_headroom(), UINT64_C(1) << 60, "with nothing known, nothing is refused");
	put("proc/meminfo", "MemTotal: 9999999 kB\nMemAvailable:   1048576 kB\n");
	cr_expect_eq(ps_memory_headroom(), (1024 - 32) * MIB);

	put("proc/self/cgroup", "5:memory:/slurm\n0::/job/step\n");
	put("sys/fs/cgroup/job/step/memory.max", "max\n");
	put("sys/fs/cgroup/job/memory.max", "536870912\n");
	put("sys/fs/cgroup/job/memory.stat", "file 400000000\nanon 104857600\n");
	cr_expect_eq(ps_memory_headroom(), (512 - 100 - 32) * MIB);

	put("sys/fs/cgroup/memory/memory.limit_in_bytes", "104857600\n");
	put("sys/fs/cgroup/memory/memory.stat", "total_rss 104861696\n");
	cr_expect_eq(ps_memory_headroom(), 0);
}

Test(headroom, a_dense_table_that_would_get_the_server_killed_is_refused)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.length = 10 * MIB});
	struct ps_store_place place = {.shard_count = 1, .range.end = 10 * MIB, .numa_node = -1};
	struct ps_store *store;

	put("proc/meminfo", "MemAvailable: 65536 kB\n");
	expect_error(ps_store_create(&spec, &place, &store), -ENOMEM, "has 32 MiB to spare");
}

static int pull(struct ps_store *store, uint64_t id)
{
	static float row[4096];

	usleep(100);
	return ps_sparse_pull(store, &id, 1, row);
}

Test(headroom, a_sparse_table_stops_growing_while_memory_is_short_and_goes_on_after)
{
	enum {
		PATIENCE = 50000
	};
	struct ps_store *store = store_of((struct til_ps_table_options){.row_length = 4096});
	uint64_t id = 0;
	int status = 0;

	put("proc/meminfo", "MemAvailable: 1000 kB\n");
	while (id < PATIENCE && !(status = pull(store, id)))
		id++;
	expect_error(status, -ENOMEM, "memory is used up");
	expect_ok(pull(store, 0));
	put("proc/meminfo", "MemAvailable: 1000000 kB\n");
	for (int tries = 0; tries < PATIENCE && status; tries++)
		status = pull(store, id);
	expect_ok(status);
	ps_store_destroy(store);
}
