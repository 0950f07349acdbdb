/*
 * An input is a manifest, a zero byte, and the shards' files end to end. The manifest's checksum is repaired, so that
 * mutations reach the checks behind it. Whatever opens is then verified, exported and restored.
 */
#include "checkpoint/manifest.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	SHARDS_MOST = 4,
	LENGTH_MOST = 1 << 16
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char dir[PATH_MAX], folder[PATH_MAX], manifest_path[PATH_MAX], export_path[PATH_MAX];

static void clean_up(void)
{
	char path[PATH_MAX];

	for (uint32_t shard = 0; shard < SHARDS_MOST; shard++)
		if (!ps_shard_path(path, folder, shard))
			unlink(path);
	unlink(manifest_path);
	unlink(export_path);
	rmdir(folder);
	rmdir(dir);
}

static void set_up(void)
{
	snprintf(dir, sizeof(dir), "%s/tillite-fuzz-XXXXXX", access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm");
	if (!mkdtemp(dir) || ps_folder_path(folder, dir, 1, PS_FOLDER_WHOLE) || mkdir(folder, 0700) ||
	    ps_path_format(manifest_path, "%s/" PS_MANIFEST_NAME, folder) ||
	    ps_path_format(export_path, "%s/export", dir))
		abort();
	atexit(clean_up);
}

static void write_file(const char *path, const void *data, size_t bytes)
{
	FILE *file = fopen(path, "w");

	if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file))
		abort();
}

static void write_shards(const struct til_ps_saved *saved, const uint8_t *data, size_t size)
{
	for (uint32_t shard = 0; shard < saved->info.shard_count && shard < SHARDS_MOST; shard++) {
		size_t bytes = saved->shards[shard].bytes < size ? saved->shards[shard].bytes : size;
		char path[PATH_MAX];

		ps_shard_path(path, folder, shard);
		write_file(path, data, bytes);
		data += bytes;
		size -= bytes;
	}
}

static void restore_and_step(const struct ps_table_spec *spec, uint32_t shard, uint32_t shard_count)
{
	static const char zeros[LENGTH_MOST * sizeof(double)];
	uint64_t unit = spec->options.row_length ? spec->options.row_length : 1;
	struct ps_store_place place = {shard, shard_count,
	                               ps_dense_range(spec->options.length, unit, 0, shard, shard_count), -1};
	struct ps_update update;
	struct ps_store *store;

	if (spec->options.length > LENGTH_MOST || ps_store_create(spec, &place, &store))
		return;
	if (ps_checkpoint_restore(dir, 1, store) == 1) {
		ps_store_begin_update(store, 1, &update);
		if (ps_spec_is_sparse(spec))
			ps_sparse_update(store, &update, &unit, 1, zeros, false);
		else
			ps_dense_update(store, &update, 0, place.range.end - place.range.begin, zeros, NULL);
	}
	ps_store_destroy(store);
}

static void use(const struct til_ps_saved *saved, size_t choice)
{
	struct ps_checkpoint_summary summary;
	uint32_t shard_count = (uint32_t)(choice % 3 + 1);

	til_ps_saved_verify(saved);
	til_ps_saved_export(saved, export_path, NULL, choice % 2 ? TIL_PS_EXPORT_OPTIMIZER : 0);
	ps_checkpoint_newest(dir, &summary);
	ps_checkpoint_summary_free(&summary);
	for (uint32_t table = 0; table < saved->info.table_count; table++)
		restore_and_step(&saved->tables[table].spec, table % shard_count, shard_count);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	size_t manifest_bytes = strnlen((const char *)data, size), used = manifest_bytes + (manifest_bytes < size);
	char *manifest = strndup((const char *)data, manifest_bytes);
	struct til_ps_saved *saved;

	if (!*dir)
		set_up();
	ps_manifest_seal(manifest, manifest_bytes);
	if (!ps_manifest_parse(manifest, manifest_bytes, folder, &saved)) {
		write_file(manifest_path, manifest, manifest_bytes);
		write_shards(saved, data + used, size - used);
		use(saved, size);
		til_ps_saved_close(saved);
	}
	free(manifest);
	return 0;
}
