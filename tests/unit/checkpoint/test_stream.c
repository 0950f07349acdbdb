/* Ranges that are long enough for direct writes, and that begin and end anywhere. */
#include "checkpoint/stream.h"
#include "cluster.h"

#include <errno.h>
#include <signal.h>
#include <sys/resource.h>

TestSuite(stream, .init = make_scratch, .fini = remove_scratch);

enum {
	RANGE = (17 << 20) + 4099,
	PIECE = 33331
};

static struct ps_file file;
static char path[PATH_MAX];

static char *create_file(size_t bytes)
{
	uint64_t *contents = malloc(bytes + sizeof(*contents));

	for (uint64_t i = 0; i <= bytes / sizeof(*contents); i++)
		contents[i] = (i + 1) * UINT64_C(0x9e3779b97f4a7c15);
	expect_ok(ps_path_format(path, "%s/ranges", scratch));
	expect_ok(ps_file_create(&file, path, bytes));
	return (char *)contents;
}

Test(stream, two_adjacent_ranges_written_in_turns_read_back_whole)
{
	char *contents = create_file(2 * (size_t)RANGE), *found = malloc(2 * (size_t)RANGE);
	struct ps_stream streams[2];

	for (size_t i = 0; i < 2; i++)
		ps_stream_open(&streams[i], &file, i * RANGE, RANGE);
	for (size_t at = 0; at < RANGE; at += PIECE)
		for (size_t i = 0; i < 2; i++)
			expect_ok(ps_stream_write(&streams[i], contents + i * RANGE + at, til_min(PIECE, RANGE - at)));
	expect_ok(ps_file_finish(&file, ps_stream_close(&streams[1], ps_stream_close(&streams[0], 0))));
	expect_ok(ps_file_open(&file, path));
	expect_ok(ps_file_read(&file, 0, found, 2 * (size_t)RANGE));
	cr_expect_eq(memcmp(found, contents, 2 * (size_t)RANGE), 0);
	ps_file_close(&file);
	free(contents);
	free(found);
}

Test(stream, a_write_that_fails_in_the_kernel_is_reported_with_the_file)
{
	size_t bytes = 16 << 20; /* Whole buffers, so that no plain write of a remainder would find the fault. */
	char *contents = create_file(bytes);
	struct ps_stream stream;

	signal(SIGXFSZ, SIG_IGN);
	cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){bytes - 4096, bytes - 4096}), 0);
	ps_stream_open(&stream, &file, 0, bytes);
	cr_expect_eq(ps_file_finish(&file, ps_stream_close(&stream, ps_stream_write(&stream, contents, bytes))),
	             -EFBIG);
	cr_expect_not_null(strstr(til_last_error(), path));
	free(contents);
}
