/*
 * A job for strace to watch, as `steady server` and `steady worker`. Every allocation in the process becomes a system
 * call on the path "allocation", and the worker marks its steady work with calls on "begin" and "end".
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps.h>
#include <unistd.h>

#define LARGE (1 << 18)
#define IDS 512
#define ROW_LENGTH 16
#define DEPTH 16

static void mark(const char *what)
{
	int saved = errno;

	if (access(what, F_OK))
		errno = saved;
}

#ifndef __SANITIZE_ADDRESS__
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes)
{
	mark("allocation");
	return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes)
{
	mark("allocation");
	return __libc_calloc(count, bytes);
}

void *realloc(void *old, size_t bytes)
{
	mark("allocation");
	return __libc_realloc(old, bytes);
}

void *aligned_alloc(size_t alignment, size_t bytes)
{
	mark("allocation");
	return __libc_memalign(alignment, bytes);
}

int posix_memalign(void **memory, size_t alignment, size_t bytes)
{
	return (*memory = aligned_alloc(alignment, bytes)) ? 0 : ENOMEM;
}
#endif

static struct til_ps_table *small, *large, *sparse;

static void check(int status)
{
	if (status) {
		fprintf(stderr, "%s\n", til_last_error());
		exit(1);
	}
}

static struct til_ps_table *open_table(struct til_ps *ps, const char *name, uint64_t length,
                                       enum til_ps_consistency consistency)
{
	struct til_ps_table_options options = {
	        sizeof(options),
	        name,
	        length,
	        length ? 0 : ROW_LENGTH,
	        .consistency = consistency,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_ADAGRAD, 0.1),
	};
	struct til_ps_table *table;

	check(til_ps_table_open(ps, &options, &table));
	return table;
}

static void work(unsigned steps)
{
	static float values[LARGE], results[LARGE];
	struct til_ps_request *requests[DEPTH];
	uint64_t ids[IDS];

	for (unsigned i = 0; i < IDS; i++)
		ids[i] = i * 7 % 400;
	while (steps--) {
		check(til_ps_push_pull(small, values, results));
		for (unsigned i = 0; i < DEPTH; i++)
			check(til_ps_start(small, TIL_PS_PUSH_PULL, values, results + 16 * i, NULL, &requests[i]));
		for (unsigned i = 0; i < DEPTH; i++)
			check(til_ps_wait(requests[i]));
		check(til_ps_push_pull(large, values, results));
		check(til_ps_pull_rows(sparse, ids, IDS, results));
		check(til_ps_push_rows(sparse, ids, IDS, values));
	}
}

int main(int argc, char **argv)
{
	bool serves = argc == 2 && !strcmp(argv[1], "server");
	struct til_ps *ps;

	check(til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), .roles = serves ? TIL_PS_SERVER : 0},
	                  &ps));
	if (serves) {
		check(til_ps_serve(ps, TIL_NEVER));
	} else {
		small = open_table(ps, "small", 16, TIL_PS_ASYNC);
		large = open_table(ps, "large", LARGE, TIL_PS_SYNC);
		sparse = open_table(ps, "sparse", 0, TIL_PS_ASYNC);
		work(20);
		for (unsigned stretch = 0; stretch < 30; stretch++) {
			mark("begin");
			work(10);
			mark("end");
		}
	}
	check(til_ps_close(ps));
	return 0;
}
