/* Opening a checkpoint, and reading and checking its tensors. */
#include "manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <tillite/background.h>
#include <unistd.h>

enum {
	PIECE_BYTES = 1 << 20,
	MOST_HELD_FILES = 256 /* Leaves room under the usual `ulimit -n`. Any more are opened as they are read. */
};

#define MANIFEST_MAX_BYTES (UINT64_C(1) << 30)

int ps_saved_open_folder(const char *folder, struct til_ps_saved **saved)
{
	char path[PATH_MAX];
	struct ps_file file;
	int status = ps_path_format(path, "%s/" PS_MANIFEST_NAME, folder);

	if (status || (status = ps_file_open(&file, path)))
		return status;

	char *text = file.bytes > MANIFEST_MAX_BYTES ? NULL : malloc(file.bytes + 1);

	if (file.bytes > MANIFEST_MAX_BYTES)
		status = til_fail(-EBADMSG, "%s is damaged: it is past the limit of 1 GiB", path);
	else
		status = text ? ps_file_read(&file, 0, text, file.bytes) : ps_fail_memory();
	if (!status)
		status = ps_manifest_parse(text, file.bytes, folder, saved);
	free(text);
	ps_file_close(&file);
	return status;
}

static int open_chain(const char *folder, uint64_t number, struct til_ps_saved **opened)
{
	struct til_ps_saved *saved = NULL;
	int status = ps_saved_open_folder(folder, &saved);

	if (status || !saved || (status = ps_chain_open(saved))) {
		til_ps_saved_close(saved);
		return status;
	}
	saved->folder_number = number;
	*opened = saved;
	return 0;
}

static bool is_one_checkpoint(const char *path)
{
	char file[PATH_MAX];

	return (!ps_shard_path(file, path, 0) && !access(file, F_OK)) ||
	       (!ps_path_format(file, "%s/" PS_MANIFEST_NAME, path) && !access(file, F_OK));
}

int til_ps_saved_open(const char *path, uint64_t number, struct til_ps_saved **saved)
{
	char folder[PATH_MAX];
	int status = 0;

	if (!number) {
		uint64_t *numbers;
		size_t count;

		status = til_ps_saved_list(path, &numbers, &count);
		number = count ? numbers[count - 1] : 0;
		free(numbers);
	}
	if (!status && !number)
		return is_one_checkpoint(path) ? open_chain(path, 0, saved)
		                               : til_fail(-ENOENT, "%s holds no finished checkpoint", path);
	if (status || (status = ps_folder_path(folder, path, number, PS_FOLDER_WHOLE)))
		return status;
	if (access(folder, F_OK) && errno == ENOENT)
		return til_fail(-ENOENT, "there is no %s", folder);
	return open_chain(folder, number, saved);
}

const struct til_ps_saved_info *til_ps_saved_info(const struct til_ps_saved *saved)
{
	return &saved->info;
}

uint64_t til_ps_saved_parent(const struct til_ps_saved *saved)
{
	return saved->parent_number;
}

const struct til_ps_saved_table *til_ps_saved_table(const struct til_ps_saved *saved, uint32_t table)
{
	return table < saved->info.table_count ? &saved->tables[table].view : NULL;
}

const struct til_ps_saved_tensor *til_ps_saved_tensor(const struct til_ps_saved *saved, uint32_t table, uint32_t tensor)
{
	const struct til_ps_saved_table *view = til_ps_saved_table(saved, table);

	return view && tensor < view->tensor_count ? &saved->tables[table].tensors[tensor] : NULL;
}

bool til_ps_saved_is_internal(const struct til_ps_saved *saved, uint32_t table)
{
	return table < saved->info.table_count && ps_spec_is_counters(&saved->tables[table].spec);
}

size_t til_ps_saved_position(const struct til_ps_saved *saved, uint32_t rank, const void **position)
{
	*position = rank < saved->info.worker_count ? saved->positions[rank].data : NULL;
	return *position ? saved->positions[rank].bytes : 0;
}

static int by_name(const void *name, const void *table)
{
	return strcmp(name, ((const struct ps_saved_table *)table)->spec.name);
}

const struct ps_saved_table *ps_saved_find(const struct til_ps_saved *saved, const char *name)
{
	return bsearch(name, saved->tables, saved->info.table_count, sizeof(*saved->tables), by_name);
}

int ps_saved_open_shard(const struct til_ps_saved *saved, uint32_t shard, struct ps_file *file)
{
	char path[PATH_MAX];
	int status = ps_shard_path(path, saved->folder, shard);

	if (!status && saved->shards[shard].is_held) {
		*file = (struct ps_file){fcntl(saved->shards[shard].held_fd, F_DUPFD_CLOEXEC, 0),
		                         saved->shards[shard].bytes};
		memcpy(file->path, path, sizeof(path));
		return file->fd < 0 ? ps_fail_errno("open", path) : 0;
	}
	if (status || (status = ps_file_open(file, path)))
		return status;
	if (file->bytes == saved->shards[shard].bytes)
		return 0;
	ps_file_close(file);
	return til_fail(-EBADMSG, "%s is damaged: it has %" PRIu64 " bytes and should have %" PRIu64, path, file->bytes,
	                saved->shards[shard].bytes);
}

static int hold_files(struct til_ps_saved *saved, uint32_t *room)
{
	for (uint32_t shard = 0; shard < saved->info.shard_count && *room; shard++, --*room) {
		struct ps_file file;
		int status = ps_saved_open_shard(saved, shard, &file);

		if (status)
			return status;
		saved->shards[shard].is_held = true;
		saved->shards[shard].held_fd = file.fd;
	}
	return 0;
}

int ps_checkpoint_open(const char *dir, uint64_t number, const atomic_bool *cancelled, struct til_ps_saved **opened)
{
	struct til_ps_saved *saved = NULL;
	uint32_t room = MOST_HELD_FILES;
	int status = til_ps_saved_open(dir, number, &saved);

	for (struct til_ps_saved *link = saved; !status && link; link = link->parent) {
		link->cancelled = cancelled;
		status = hold_files(link, &room);
	}
	if (status)
		til_ps_saved_close(saved);
	else
		*opened = saved;
	return status;
}

void ps_tensor_reader_init(struct ps_tensor_reader *reader, const struct ps_file *file,
                           const struct ps_saved_table *table, const struct ps_part *part, uint32_t tensor)
{
	struct til_ps_saved_tensor tensors[PS_TENSORS_MAX];

	ps_part_tensors(&table->spec, part, tensors);
	*reader = (struct ps_tensor_reader){
	        .file = file,
	        .table = table->spec.name,
	        .tensor = tensors[tensor].name,
	        .offset = part->offsets[tensor],
	        .left = tensors[tensor].bytes,
	        .checksum = part->checksums[tensor],
	};
	XXH3_64bits_reset(&reader->hash);
}

int ps_tensor_read(struct ps_tensor_reader *reader, void *to, size_t bytes)
{
	for (size_t done = 0, step; done < bytes; done += step) {
		step = til_min(bytes - done, TIL_BACKGROUND_STEP_BYTES);

		int status = ps_file_read(reader->file, reader->offset + done, (char *)to + done, step);

		if (status)
			return status;
		XXH3_64bits_update(&reader->hash, (char *)to + done, step);
		til_background_yield();
	}
	reader->offset += bytes;
	reader->left -= bytes;
	if (reader->left || XXH3_64bits_digest(&reader->hash) == reader->checksum)
		return 0;
	if (!reader->table)
		return til_fail(-EBADMSG, "%s is damaged: its header does not match its checksum", reader->file->path);
	return til_fail(-EBADMSG, "%s is damaged: tensor \"%s/%s\" does not match its checksum", reader->file->path,
	                reader->table, reader->tensor);
}

int ps_tensor_drain(struct ps_tensor_reader *reader, ps_tensor_sink_fn *sink, void *context)
{
	size_t room = reader->left < PIECE_BYTES ? reader->left : PIECE_BYTES;
	char *piece = malloc(room + 1);
	int status = piece ? 0 : ps_fail_memory();

	while (!status && reader->left) {
		size_t bytes = reader->left < room ? reader->left : room;

		status = ps_tensor_read(reader, piece, bytes);
		if (!status && sink)
			status = sink(context, piece, bytes);
	}
	free(piece);
	return status;
}

int ps_part_stream_deleted(const struct ps_file *file, const struct ps_saved_table *table, const struct ps_part *part,
                           ps_tensor_sink_fn *sink, void *context)
{
	struct ps_tensor_reader reader;

	if (!part->deleted_count)
		return 0;
	ps_tensor_reader_init(&reader, file, table, part, table->view.tensor_count);
	return ps_tensor_drain(&reader, sink, context);
}

/* As the tensor lies in this checkpoint's own files. */
static int stream_stored(const struct til_ps_saved *saved, const struct ps_saved_table *table, uint32_t tensor,
                         ps_tensor_sink_fn *sink, void *context)
{
	int status = 0;

	for (const struct ps_part *part = table->parts; !status && part < table->parts + table->part_count; part++) {
		struct ps_tensor_reader reader;
		struct ps_file file;

		if (!(part->item_count + part->deleted_count) ||
		    (status = ps_saved_open_shard(saved, part->shard, &file)))
			continue;
		ps_tensor_reader_init(&reader, &file, table, part, tensor);
		status = ps_tensor_drain(&reader, sink, context);
		ps_file_close(&file);
	}
	return status;
}

int ps_saved_stream(const struct til_ps_saved *saved, const struct ps_saved_table *table, uint32_t tensor,
                    ps_tensor_sink_fn *sink, void *context)
{
	return (table->is_delta ? ps_chain_stream : stream_stored)(saved, table, tensor, sink, context);
}

static int append(void *cursor, const void *data, size_t bytes)
{
	*(void **)cursor = mempcpy(*(void **)cursor, data, bytes);
	return 0;
}

int til_ps_saved_read(const struct til_ps_saved *saved, uint32_t table, uint32_t tensor, void *to, size_t bytes)
{
	const struct til_ps_saved_tensor *wanted = til_ps_saved_tensor(saved, table, tensor);

	if (!wanted)
		return til_fail(-EINVAL, "%s has no tensor %" PRIu32 " of table %" PRIu32, saved->folder, tensor,
		                table);
	if (bytes != wanted->bytes)
		return til_fail(-EINVAL, "tensor \"%s/%s\" has %" PRIu64 " bytes, not %zu",
		                saved->tables[table].spec.name, wanted->name, wanted->bytes, bytes);
	return ps_saved_stream(saved, &saved->tables[table], tensor, append, &to);
}

static int verify_header(const struct til_ps_saved *saved, uint32_t shard)
{
	struct ps_file file;
	struct ps_tensor_reader reader = {
	        .file = &file,
	        .left = saved->shards[shard].header_bytes,
	        .checksum = saved->shards[shard].header_checksum,
	};
	int status = ps_saved_open_shard(saved, shard, &file);

	if (status)
		return status;
	XXH3_64bits_reset(&reader.hash);
	status = ps_tensor_drain(&reader, NULL, NULL);
	ps_file_close(&file);
	return status;
}

int ps_saved_verify_headers(const struct til_ps_saved *saved)
{
	int status = 0;

	for (; saved; saved = saved->parent)
		for (uint32_t shard = 0; !status && shard < saved->info.shard_count; shard++)
			status = verify_header(saved, shard);
	return status;
}

int til_ps_saved_verify_own(const struct til_ps_saved *saved)
{
	int status = 0;

	for (uint32_t shard = 0; !status && shard < saved->info.shard_count; shard++)
		status = verify_header(saved, shard);
	for (const struct ps_saved_table *table = saved->tables; table < saved->tables + saved->info.table_count;
	     table++)
		for (uint32_t tensor = 0; !status && tensor < table->view.tensor_count + table->is_delta; tensor++)
			status = stream_stored(saved, table, tensor, NULL, NULL);
	return status ? status : ps_states_verify(saved);
}

int til_ps_saved_verify(const struct til_ps_saved *saved)
{
	int status = 0;

	for (; !status && saved; saved = saved->parent)
		status = til_ps_saved_verify_own(saved);
	return status;
}
