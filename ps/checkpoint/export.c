/* A checkpoint's tables, joined into one safetensors file. */
#include "manifest.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct choice {
	const struct ps_saved_table *table;
	uint32_t tensor;
};

struct export_job {
	const struct til_ps_saved *saved;
	struct choice *choices;
	size_t count;
	struct ps_file file;
	uint64_t offset;
};

/* Wider types go first, so that every tensor is aligned in the file. @is_named is by table, or NULL for all. */
static void choose(struct export_job *job, const bool *is_named, unsigned flags, size_t element_bytes)
{
	const struct til_ps_saved *saved = job->saved;

	for (const struct ps_saved_table *table = saved->tables; table < saved->tables + saved->info.table_count;
	     table++) {
		bool is_chosen = is_named ? is_named[table - saved->tables] : !ps_spec_is_counters(&table->spec);
		uint32_t count = is_chosen ? table->view.tensor_count : 0;

		for (uint32_t i = 0; i < count; i++) {
			bool is_state = i > 0 && i < count - ps_spec_is_sparse(&table->spec);

			if (ps_type_size(table->tensors[i].type) == element_bytes &&
			    (!is_state || flags & TIL_PS_EXPORT_OPTIMIZER))
				job->choices[job->count++] = (struct choice){table, i};
		}
	}
}

static int append(void *context, const void *data, size_t bytes)
{
	struct export_job *job = context;

	job->offset += bytes;
	return ps_file_write(&job->file, job->offset - bytes, data, bytes);
}

/* What an import needs besides the tensors. The format allows only strings in the metadata. */
static void describe(struct ps_safetensors *header, const struct ps_saved_table *table)
{
	char key[sizeof(PS_EXPORT_KEY) + TIL_PS_NAME_MAX], rate[PS_FIELD_TEXT_MAX];

	snprintf(key, sizeof(key), PS_EXPORT_KEY "%s", table->spec.name);
	ps_format_real(table->view.learning_rate, rate);

	json_t *json = json_pack("{s:o, s:I, s:s}", "options", ps_options_to_json(&table->spec), "steps",
	                         (json_int_t)table->view.steps, "learning_rate", rate);
	char *text = json ? json_dumps(json, JSON_COMPACT) : NULL;

	if (json_object_set_new(json_object_get(header->entries, "__metadata__"), key, json_string(text)) &&
	    !header->status)
		header->status = ps_fail_memory();
	free(text);
	json_decref(json);
}

static int write_file(struct export_job *job, const char *path)
{
	struct ps_safetensors header;
	size_t header_bytes;
	char *text;

	ps_safetensors_begin(&header, 0);
	for (const struct choice *choice = job->choices; choice < job->choices + job->count; choice++) {
		if (choice->tensor == 0)
			describe(&header, choice->table);
		ps_safetensors_add(&header, choice->table->spec.name, &choice->table->tensors[choice->tensor],
		                   choice->tensor == 0 && !ps_spec_is_sparse(&choice->table->spec));
	}

	int status = ps_safetensors_end(&header, &text, &header_bytes);

	if (status)
		return status;
	status = ps_file_create(&job->file, path, header_bytes + header.data_bytes);
	if (!status) {
		status = append(job, text, header_bytes);
		for (size_t i = 0; !status && i < job->count; i++)
			status =
			        ps_saved_stream(job->saved, job->choices[i].table, job->choices[i].tensor, append, job);
		status = ps_file_finish(&job->file, status);
	}
	free(text);
	return status;
}

static int check_request(const struct til_ps_saved *saved, const char *file, const char *const *tables, unsigned flags)
{
	struct stat status;

	if (flags & ~(unsigned)TIL_PS_EXPORT_OPTIMIZER)
		return til_fail(-EINVAL, "an export flag is set that tillite %s lacks; upgrade the library",
		                til_version());
	if (!stat(file, &status) && !S_ISREG(status.st_mode))
		return til_fail(-EINVAL, "%s is not a plain file; name the file to write, such as model.safetensors",
		                file);
	for (; tables && *tables; tables++)
		if (!ps_saved_find(saved, *tables))
			return til_fail(-ENOENT, "%s has no table \"%s\"; `tillite checkpoint show` lists them",
			                saved->folder, *tables);
	/* The manifest's sizes are not trusted with the disk's space until the files bear them out. */
	return ps_saved_verify_headers(saved);
}

int til_ps_saved_export(const struct til_ps_saved *saved, const char *file, const char *const *tables, unsigned flags)
{
	struct export_job job = {.saved = saved};
	char partial[PATH_MAX];
	int status = check_request(saved, file, tables, flags);

	if (status || (status = ps_path_format(partial, "%s.%ld.partial", file, (long)gettid())))
		return status;
	job.choices = calloc(saved->info.table_count + 1, PS_TENSORS_MAX * sizeof(*job.choices));
	bool *is_named = tables && job.choices ? calloc(saved->info.table_count + 1, sizeof(bool)) : NULL;

	if (!job.choices || (tables && !is_named)) {
		free(job.choices);
		return ps_fail_memory();
	}
	for (; tables && *tables; tables++)
		is_named[ps_saved_find(saved, *tables) - saved->tables] = true;
	choose(&job, is_named, flags, sizeof(uint64_t));
	choose(&job, is_named, flags, sizeof(uint32_t));
	choose(&job, is_named, flags, sizeof(uint16_t));
	free(is_named);
	unlink(partial); /* Left by an export that was killed. */
	status = write_file(&job, partial);
	if (!status && rename(partial, file)) {
		status = ps_fail_errno("write", file);
		unlink(partial);
	}
	free(job.choices);
	return status;
}
