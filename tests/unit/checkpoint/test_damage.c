/* Damaged files, full disks and writers that die. */
#include "cluster.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MANIFEST "checkpoint-000002/manifest.json"
#define SHARD "checkpoint-000002/shard-0001.safetensors"

static struct ps_table_spec specs[2];
static struct cluster cluster;

/* Two checkpoints, of which the tests damage the second. */
static void set_up(void)
{
	make_scratch();
	specs[0] = spec_of(
	        (struct til_ps_table_options){.name = "dense", .length = 20, .optimizer = rule_case(TIL_PS_ADAM)});
	specs[1] = spec_of((struct til_ps_table_options){.name = "sparse", .row_length = 2});
	cluster = cluster_of(specs, 2, 2);
	cluster_step(&cluster, 0);
	cluster_save(&cluster);
	cluster_save(&cluster);
}

static void tear_down(void)
{
	cluster_free(&cluster);
	remove_scratch();
}

TestSuite(damage, .init = set_up, .fini = tear_down);

static int verify(uint64_t number)
{
	struct til_ps_saved *saved = NULL;
	int status = til_ps_saved_open(scratch, number, &saved);

	status = status ? status : til_ps_saved_verify(saved);
	til_ps_saved_close(saved);
	return status;
}

static int restore(void)
{
	struct cluster restored = cluster_of(specs, 2, 3);
	int status = cluster_restore(&restored, scratch);

	cluster_free(&restored);
	return status;
}

static void flip_bit(int fd, off_t offset)
{
	uint8_t byte = 0;

	if (pread(fd, &byte, 1, offset) != 1 || pwrite(fd, &(uint8_t){byte ^ 1 << offset % 8}, 1, offset) != 1)
		cr_assert_fail("cannot change byte %ld", (long)offset);
}

Test(damage, a_flipped_bit_in_any_byte_of_any_file_is_found_and_named)
{
	static const char *const names[] = {MANIFEST, SHARD};

	for (int i = 0; i < 2; i++) {
		int fd = open(in_scratch(names[i]), O_RDWR);

		for (off_t offset = 0, end = lseek(fd, 0, SEEK_END); offset < end; offset++) {
			flip_bit(fd, offset);
			if (verify(2) != -EBADMSG || !strstr(til_last_error(), names[i]))
				cr_assert_fail("byte %ld of %s: %s", (long)offset, names[i], til_last_error());
			if (offset % 97 == 0)
				expect_error(restore(), -EBADMSG, "move its folder away");
			flip_bit(fd, offset);
		}
		close(fd);
	}
	expect_ok(verify(2));
}

Test(damage, a_short_or_missing_file_stops_a_restore_and_the_previous_checkpoint_stands)
{
	char away[PATH_MAX];

	cr_assert_eq(truncate(in_scratch(SHARD), 100), 0);
	expect_error(restore(), -EBADMSG, SHARD " is damaged: it has 100 bytes");
	unlink(in_scratch(SHARD));
	expect_error(restore(), -EBADMSG, SHARD " is missing");
	cr_assert_eq(truncate(in_scratch(MANIFEST), 0), 0);
	expect_error(restore(), -EBADMSG, MANIFEST " is damaged");
	snprintf(away, sizeof(away), "%s", in_scratch("away"));
	cr_assert_eq(rename(in_scratch("checkpoint-000002"), away), 0);
	cr_expect_eq(restore(), 1, "%s", til_last_error());
}

/* Replace text of the same length, and seal the result, as a faulty or a later writer would. */
static int parse_with(const char *old, const char *replacement)
{
	static char text[16384];
	struct til_ps_saved *saved = NULL;
	FILE *file = fopen(in_scratch(MANIFEST), "r");
	size_t bytes = fread(text, 1, sizeof(text) - 1, file);

	fclose(file);
	cr_assert(strstr(text, old), "the manifest lacks %s", old);
	memcpy(strstr(text, old), replacement, strlen(old));
	ps_manifest_seal(text, bytes);

	int status = ps_manifest_parse(text, bytes, "folder", &saved);

	til_ps_saved_close(saved);
	return status;
}

Test(damage, a_well_sealed_manifest_is_still_checked)
{
	expect_ok(parse_with("\"step\": 20", "\"step\": 21"));
	expect_error(parse_with("\"version\": 1", "\"version\": 3"), -ENOTSUP, "version 3");
	expect_error(parse_with("\"first\": 10", "\"first\": 11"), -EBADMSG, "do not fit");
	expect_error(parse_with("\"length\": \"20\"", "\"length\": \"21\""), -EBADMSG, "do not cover");
	expect_error(parse_with("\"count\": 10", "\"count\": -1"), -EBADMSG, "malformed");
	expect_error(parse_with("\"row_length\": \"2\"", "\"row_length\": \"1\""), -EBADMSG, "do not fill");
	expect_error(parse_with("\"sparse\"", "\"a-name\""), -EBADMSG, "out of order");
}

Test(damage, nothing_is_committed_without_every_shards_file_and_tables)
{
	cluster_cut(&cluster);
	expect_ok(cluster_write(&cluster));
	unlink(in_scratch("checkpoint-000003.partial/shard-0001.safetensors"));
	expect_error(cluster_commit(&cluster, 1), -EBADMSG, "must share checkpoint-dir");

	cluster_cut(&cluster);
	ps_snapshot_free(cluster.snapshots[1]);
	expect_ok(ps_snapshot_cut_after(cluster.stores[1], 1, 0, 0, &cluster.snapshots[1]));
	expect_ok(cluster_write(&cluster));
	expect_error(cluster_commit(&cluster, 1), -EAGAIN, "different tables");
	expect_ok(verify(1));
	expect_ok(verify(2));
}

Test(damage, a_file_size_limit_is_an_error_and_not_a_signal)
{
	struct rlimit usual;

	getrlimit(RLIMIT_FSIZE, &usual);
	cluster_cut(&cluster);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, usual.rlim_max});

	int status = cluster_write(&cluster);

	setrlimit(RLIMIT_FSIZE, &usual);
	expect_error(status, -EFBIG, "ulimit -f");
}

Test(damage, a_full_disk_is_named_and_the_previous_checkpoint_stands)
{
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount("test", scratch, "tmpfs", 0, "size=256k"))
		cr_skip_test("a full disk needs a small file system of our own, which only root may mount");

	struct ps_table_spec big = spec_of((struct til_ps_table_options){.length = 100000});
	struct cluster larger = cluster_of(&big, 1, 2);

	cluster_save(&cluster);
	cluster_cut(&larger);
	expect_error(cluster_write(&larger), -ENOSPC,
	             "shard-0001.safetensors: No space left on device; free some space");
	expect_ok(verify(0));

	/* This time the shards' files fit and the manifest does not. */
	cluster_cut(&cluster);
	expect_ok(cluster_write(&cluster));

	int filler = open(in_scratch("filler"), O_WRONLY | O_CREAT, 0600);

	while (write(filler, scratch, sizeof(scratch)) > 0)
		;
	close(filler);
	expect_error(cluster_commit(&cluster, 1), -ENOSPC, "manifest.json");
	expect_ok(verify(1));
	unlink(in_scratch("filler"));
	cluster_save(&cluster);
	cluster_free(&larger);
	umount(scratch);
}

static void save_for_ever(void)
{
	for (;;) {
		if (ps_checkpoint_prepare(scratch, &cluster.number) ||
		    ps_snapshot_cut_after(cluster.stores[0], 2, 0, 0, &cluster.snapshots[0]) ||
		    ps_snapshot_cut_after(cluster.stores[1], 2, 0, 0, &cluster.snapshots[1]) ||
		    cluster_write(&cluster) || cluster_commit(&cluster, 1))
			_exit(1);
	}
}

Test(damage, a_writer_killed_at_any_moment_leaves_a_whole_checkpoint)
{
	uint64_t seed = 6;

	for (int kills = 0; kills < 100; kills++) {
		pid_t writer = fork();
		int how;

		if (writer == 0)
			save_for_ever();
		cr_assert_gt(writer, 0);
		usleep((useconds_t)(next_random(&seed) % 15000));
		kill(writer, SIGKILL);
		waitpid(writer, &how, 0);
		cr_assert(WIFSIGNALED(how), "the writer failed by itself");
		expect_ok(verify(0));
	}
	cr_expect_eq(restore(), 1, "%s", til_last_error());
}
