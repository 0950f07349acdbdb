/* The workers' own state in a checkpoint: a file for each, which workers whose bytes are the same share. */
#include "manifest.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <tillite/background.h>
#include <tillite/ps_checkpoint.h>

struct ps_state *ps_state_new(const void *data, size_t bytes)
{
	struct ps_state *state = malloc(sizeof(*state) + bytes);

	if (state)
		*state = (struct ps_state){.references = 1, .bytes = bytes};
	if (state && data)
		memcpy(state->data, data, bytes);
	return state;
}

void ps_state_assign(struct ps_state **place, struct ps_state *state)
{
	if (state)
		state->references++;
	if (*place && !--(*place)->references)
		free(*place);
	*place = state;
}

static int state_path(char path[PATH_MAX], const char *folder, uint32_t file)
{
	return ps_path_format(path, "%s/worker-%04" PRIu32 ".state", folder, file);
}

static int write_state(const struct ps_state *state, const char *folder, uint32_t rank, json_t **entry)
{
	char path[PATH_MAX];
	struct ps_file file;
	XXH3_state_t hash = {0};
	int status = state_path(path, folder, rank);

	if (status || (status = ps_file_create(&file, path, state->bytes)))
		return status;
	XXH3_64bits_reset(&hash);
	for (size_t done = 0, step; !status && done < state->bytes; done += step) {
		step = til_min(state->bytes - done, TIL_BACKGROUND_STEP_BYTES);
		XXH3_64bits_update(&hash, state->data + done, step);
		status = ps_file_write(&file, done, state->data + done, step);
		til_background_yield();
	}
	*entry = json_pack("{s:I, s:I, s:o}", "file", (json_int_t)rank, "bytes", (json_int_t)state->bytes, "checksum",
	                   ps_checksum_to_json(XXH3_64bits_digest(&hash)));
	return ps_file_finish(&file, status);
}

int ps_states_write(const struct ps_checkpoint_summary *summary, const char *folder, json_t *manifest)
{
	json_t *entries = json_array();
	bool has_any = false;
	int status = 0;

	for (uint32_t rank = 0; !status && summary->states && rank < summary->worker_count; rank++) {
		json_t *entry = json_null();
		uint32_t first = 0;

		while (summary->states[first] != summary->states[rank])
			first++;
		if (first < rank)
			entry = json_incref(json_array_get(entries, first));
		else if (summary->states[rank])
			status = write_state(summary->states[rank], folder, rank, &entry);
		if (json_array_append_new(entries, entry) && !status)
			status = ps_fail_memory();
		has_any |= summary->states[rank] != NULL;
	}
	if (!status && has_any && json_object_set(manifest, "states", entries))
		status = ps_fail_memory();
	json_decref(entries);
	return status;
}

/* With @to NULL it is only checked. */
static int read_state(const struct til_ps_saved *saved, uint32_t rank, void *to)
{
	const struct ps_saved_state *state = &saved->states[rank];
	char path[PATH_MAX];
	struct ps_file file;
	struct ps_tensor_reader reader = {.file = &file, .left = state->bytes, .checksum = state->checksum};
	int status = state_path(path, saved->folder, state->file);

	if (status || (status = ps_file_open(&file, path)))
		return status;
	XXH3_64bits_reset(&reader.hash);
	if (file.bytes != state->bytes)
		status = -EBADMSG;
	else
		status = to ? ps_tensor_read(&reader, to, state->bytes) : ps_tensor_drain(&reader, NULL, NULL);
	ps_file_close(&file);
	return status == -EBADMSG ? til_fail(status, "%s is damaged: it does not match its checksum", path) : status;
}

int ps_states_verify(const struct til_ps_saved *saved)
{
	int status = 0;

	for (uint32_t rank = 0; !status && rank < saved->info.worker_count; rank++)
		if (saved->states[rank].bytes && saved->states[rank].file == rank)
			status = read_state(saved, rank, NULL);
	return status;
}

int ps_states_load(const struct til_ps_saved *saved, struct ps_state **states)
{
	int status = 0;

	for (uint32_t rank = 0; !status && rank < saved->info.worker_count; rank++) {
		const struct ps_saved_state *entry = &saved->states[rank];

		if (entry->bytes && entry->file < rank)
			ps_state_assign(&states[rank], states[entry->file]);
		else if (entry->bytes && !(states[rank] = ps_state_new(NULL, entry->bytes)))
			status = ps_fail_memory();
		else if (entry->bytes)
			status = read_state(saved, rank, states[rank]->data);
	}
	return status;
}

size_t til_ps_saved_state_bytes(const struct til_ps_saved *saved, uint32_t rank)
{
	return rank < saved->info.worker_count ? saved->states[rank].bytes : 0;
}

int til_ps_saved_read_state(const struct til_ps_saved *saved, uint32_t rank, void *to, size_t bytes)
{
	size_t has = til_ps_saved_state_bytes(saved, rank);

	if (!has)
		return til_fail(-ENOENT, "%s holds no attached state of worker %" PRIu32, saved->folder, rank);
	if (bytes != has || !to)
		return til_fail(-EINVAL, "worker %" PRIu32 "'s state needs room for exactly %zu bytes", rank, has);
	return read_state(saved, rank, to);
}
