/*
 * An input is a manifest, a zero byte, and the files of its shards and workers end to end. A second checkpoint may
 * follow in the same form. Each manifest's checksum is repaired, and that of its parent, so that mutations reach the
 * checks behind them. Whatever opens is then verified, exported and restored.
 * An input that starts with no manifest is imported as a safetensors file.
 */
#include "checkpoint/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	CHECKPOINTS_MOST = 2,
	FILES_MOST = 4,
	LENGTH_MOST = 1 << 16
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char dir[PATH_MAX], export_path[PATH_MAX], lock_path[PATH_MAX];

static void remove_checkpoints(void)
{
	char whole[PATH_MAX], partial[PATH_MAX];

	for (uint64_t number = 1; number <= CHECKPOINTS_MOST; number++) {
		ps_folder_path(whole, dir, number, PS_FOLDER_WHOLE);
		ps_folder_path(partial, dir, number, PS_FOLDER_PARTIAL);
		if (!rename(whole, partial))
			ps_checkpoint_discard(dir, number);
	}
}

static void clean_up(void)
{
	remove_checkpoints();
	unlink(export_path);
	unlink(lock_path);
	rmdir(dir);
}

static void set_up(void)
{
	snprintf(dir, sizeof(dir), "%s/tillite-fuzz-XXXXXX", access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm");
	if (!mkdtemp(dir) || ps_path_format(export_path, "%s/export", dir) ||
	    ps_path_format(lock_path, "%s/.lock", dir))
		abort();
	atexit(clean_up);
}

static void write_file(const char *path, const void *data, size_t bytes)
{
	FILE *file = fopen(path, "w");

	if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file))
		abort();
}

/* Returns how many bytes of @data they take. */
static size_t write_files(const struct til_ps_saved *saved, const uint8_t *data, size_t size)
{
	char path[PATH_MAX];
	size_t used = 0;

	for (uint32_t shard = 0; shard < saved->info.shard_count && shard < FILES_MOST; shard++) {
		size_t bytes = til_min(saved->shards[shard].bytes, size - used);

		ps_shard_path(path, saved->folder, shard);
		write_file(path, data + used, bytes);
		used += bytes;
	}
	for (uint32_t rank = 0; rank < saved->info.worker_count && rank < FILES_MOST; rank++) {
		size_t bytes = saved->states[rank].file == rank ? til_min(saved->states[rank].bytes, size - used) : 0;

		ps_path_format(path, "%s/worker-%04" PRIu32 ".state", saved->folder, rank);
		write_file(path, data + used, bytes);
		used += bytes;
	}
	return used;
}

static void restore_and_step(const struct ps_table_spec *spec, uint64_t number, uint32_t shard, uint32_t shard_count)
{
	static const char zeros[LENGTH_MOST * sizeof(double)];
	uint64_t unit = spec->options.row_length ? spec->options.row_length : 1;
	struct ps_store_place place = {shard, shard_count,
	                               ps_dense_range(spec->options.length, unit, 0, shard, shard_count), -1};
	struct ps_update update;
	struct ps_store *store;

	if (spec->options.length > LENGTH_MOST || ps_store_create(spec, &place, &store))
		return;
	if (ps_checkpoint_restore(dir, number, store) == 1) {
		ps_store_begin_update(store, 1, &update);
		if (ps_spec_is_sparse(spec))
			ps_sparse_update(store, &update, &unit, 1, zeros, false);
		else
			ps_dense_update(store, &update, 0, place.range.end - place.range.begin, zeros, NULL);
	}
	ps_store_destroy(store);
}

static void use(uint64_t number, size_t choice)
{
	struct til_ps_saved *saved;
	struct ps_checkpoint_summary summary;
	uint32_t shard_count = (uint32_t)(choice % 3 + 1);

	if (til_ps_saved_open(dir, number, &saved))
		return;
	ps_checkpoint_choose_parent(dir, number);
	til_ps_saved_verify(saved);
	til_ps_saved_export(saved, export_path, NULL, choice % 2 ? TIL_PS_EXPORT_OPTIMIZER : 0);
	ps_checkpoint_newest(dir, &summary);
	ps_checkpoint_summary_free(&summary);
	for (uint32_t table = 0; table < saved->info.table_count; table++)
		restore_and_step(&saved->tables[table].spec, number, table % shard_count, shard_count);
	til_ps_saved_close(saved);
}

static void repair_parent(char *manifest, uint64_t checksum)
{
	static const char key[] = "\"checksum\": \"";
	char *parent = strstr(manifest, "\"parent\""), *member = parent ? strstr(parent, key) : NULL,
	     digits[PS_CHECKSUM_DIGITS + 1];

	snprintf(digits, sizeof(digits), "%016" PRIx64, checksum);
	if (member && strlen(member) >= strlen(key) + PS_CHECKSUM_DIGITS)
		memcpy(member + strlen(key), digits, PS_CHECKSUM_DIGITS);
}

/* Returns how many bytes of @data it takes, or 0 if its manifest is refused. @checksum is its parent's, then its own.
 */
static size_t write_checkpoint(uint64_t number, const uint8_t *data, size_t size, uint64_t *checksum)
{
	size_t manifest_bytes = strnlen((const char *)data, size), used = 0;
	char *manifest = strndup((const char *)data, manifest_bytes), folder[PATH_MAX], path[PATH_MAX];
	struct til_ps_saved *saved;

	repair_parent(manifest, *checksum);
	ps_manifest_seal(manifest, manifest_bytes);
	ps_folder_path(folder, dir, number, PS_FOLDER_WHOLE);
	if (!ps_manifest_parse(manifest, manifest_bytes, folder, &saved)) {
		if (mkdir(folder, 0700) || ps_path_format(path, "%s/" PS_MANIFEST_NAME, folder))
			abort();
		write_file(path, manifest, manifest_bytes);
		used = manifest_bytes + (manifest_bytes < size);
		used += write_files(saved, data + used, size - used);
		*checksum = saved->checksum;
		til_ps_saved_close(saved);
	}
	free(manifest);
	return used;
}

/* Whatever an import accepts must make a checkpoint that is whole. */
static void import(const uint8_t *data, size_t size)
{
	struct til_ps_saved *saved;

	write_file(export_path, data, size);
	if (til_ps_saved_import(export_path, dir, NULL, NULL, size % 2 ? TIL_PS_IMPORT_VALUES_ONLY : 0))
		return;
	if (til_ps_saved_open(dir, 1, &saved) || til_ps_saved_verify(saved))
		abort();
	til_ps_saved_close(saved);
	use(1, size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint64_t count = 0, checksum = 0;

	if (!*dir)
		set_up();
	remove_checkpoints();
	for (size_t used = 0, bytes; count < CHECKPOINTS_MOST && used < size; used += bytes, count++)
		if (!(bytes = write_checkpoint(count + 1, data + used, size - used, &checksum)))
			break;
	if (count)
		use(count, size);
	else
		import(data, size);
	return 0;
}
