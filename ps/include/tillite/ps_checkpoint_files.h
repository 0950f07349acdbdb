/**
 * @file Reading checkpoints from disk, outside any job; exporting them, and importing safetensors files.
 *
 * Errors: -ENOENT there is no such checkpoint; -EBADMSG a file is damaged, and til_last_error() names it; -ENOTSUP a
 * later release wrote it. An open checkpoint may be read by several threads at once.
 * The structs here belong to the checkpoint, last until it is closed, and may gain members at their ends.
 */
#ifndef TILLITE_PS_CHECKPOINT_FILES_H
#define TILLITE_PS_CHECKPOINT_FILES_H

#include <tillite/ps.h>

TIL_BEGIN_DECLS

/** One checkpoint. */
struct til_ps_saved;

struct til_ps_saved_info {
	const char *folder;
	uint64_t number;
	uint64_t step;
	int64_t time; /**< When it was finished, in seconds since 1970. */
	uint64_t bytes;
	uint32_t worker_count;
	uint32_t shard_count;
	uint32_t table_count;
};

struct til_ps_saved_table {
	const struct til_ps_table_options *options; /**< The options that the table was opened with, and its name. */
	uint64_t steps;                             /**< How many steps its optimizer has taken. */
	double learning_rate;                       /**< The learning rate when the checkpoint was taken. */
	uint32_t tensor_count;
};

/**
 * A table's first tensor is "values". Its optimizer's state follows, under torch.optim's names, and with
 * expire_after then "last_step". A sparse table's last is "ids", as int64; its rows come in no particular order, but in
 * the same one in each tensor.
 */
struct til_ps_saved_tensor {
	const char *name;
	enum til_ps_type type; /**< float32 for a table of 16-bit floats, unless its `storage` says otherwise. */
	uint32_t dimension_count;
	uint64_t shape[2];
	uint64_t bytes;
};

/** Names as manifests spell them: "float32", "adamw". */
TIL_API const char *til_ps_type_name(enum til_ps_type type);
TIL_API const char *til_ps_rule_name(enum til_ps_rule rule);

/** The numbers of the finished checkpoints in @p dir, oldest first, in an array to free(). */
TIL_API int til_ps_saved_list(const char *dir, uint64_t **numbers, size_t *count);
/**
 * Read and check a checkpoint's manifest, and those of any that it builds on. Its tables then read as whole ones.
 * @param path   A job's `checkpoint-dir`, or the folder of one checkpoint.
 * @param number Which checkpoint of a `checkpoint-dir`; 0 for the newest.
 */
TIL_API int til_ps_saved_open(const char *path, uint64_t number, struct til_ps_saved **saved);
TIL_API void til_ps_saved_close(struct til_ps_saved *saved);

TIL_API const struct til_ps_saved_info *til_ps_saved_info(const struct til_ps_saved *saved);
/** The number of the checkpoint that an incremental one builds on, whose bytes its info leaves out; else 0. */
TIL_API uint64_t til_ps_saved_parent(const struct til_ps_saved *saved);
/** Tables are in the order of their names. NULL past the last. */
TIL_API const struct til_ps_saved_table *til_ps_saved_table(const struct til_ps_saved *saved, uint32_t table);
TIL_API const struct til_ps_saved_tensor *til_ps_saved_tensor(const struct til_ps_saved *saved, uint32_t table,
                                                              uint32_t tensor);
/** Whether no program opened the table, as it holds another table's counts for admit_after. */
TIL_API bool til_ps_saved_is_internal(const struct til_ps_saved *saved, uint32_t table);
/** What worker @p rank last gave til_ps_step(). @return Its size; 0 if there is none. */
TIL_API size_t til_ps_saved_position(const struct til_ps_saved *saved, uint32_t rank, const void **position);
/** The size of what worker @p rank had attached with til_ps_attach(); 0 if nothing. */
TIL_API size_t til_ps_saved_state_bytes(const struct til_ps_saved *saved, uint32_t rank);
/** Read that state into @p to, checking its checksum. @p bytes must be its size. */
TIL_API int til_ps_saved_read_state(const struct til_ps_saved *saved, uint32_t rank, void *to, size_t bytes);

/** Join one tensor from every shard's file into @p to, checking its checksums. @p bytes must be the tensor's. */
TIL_API int til_ps_saved_read(const struct til_ps_saved *saved, uint32_t table, uint32_t tensor, void *to,
                              size_t bytes);
/** Check every byte of every file, and of the checkpoints that it builds on. */
TIL_API int til_ps_saved_verify(const struct til_ps_saved *saved);
/** The same, without those that it builds on. */
TIL_API int til_ps_saved_verify_own(const struct til_ps_saved *saved);

enum til_ps_export_flags {
	TIL_PS_EXPORT_OPTIMIZER = 1 << 0, /**< Include the optimizers' state. */
};

/**
 * Write the tables to one safetensors file, which appears whole or not at all. A dense table's values take its name;
 * every other tensor is called TABLE/TENSOR.
 * @param tables The names of those to write, ended by NULL. NULL for all.
 */
TIL_API int til_ps_saved_export(const struct til_ps_saved *saved, const char *file, const char *const *tables,
                                unsigned flags);

enum til_ps_import_flags {
	TIL_PS_IMPORT_VALUES_ONLY = 1 << 0, /**< Leave out any optimizer state that the file has. */
};

/**
 * Overwrite a table of a running job with tensors of a safetensors file, outside any round. One worker calls it.
 *
 * The values are the tensor NAME/values, NAME or NAME.weight. A sparse table's ids are NAME/ids, or else count from 0;
 * its other rows stay. Floats are converted to the table's type. The optimizer's state comes from the file if that has
 * any, and then a table that has taken no step also gets the exported count of steps. Otherwise it starts afresh.
 * A file that does not fit is refused before anything changes.
 * @param name NULL for the table's name, or for "weight" if that is the file's only tensor.
 */
TIL_API int til_ps_import(struct til_ps_table *table, const char *file, const char *name, unsigned flags);
/**
 * Make the first checkpoint of @p dir from a safetensors file, for a job to resume or a server to serve.
 * A table has the options that it was exported with. Any other tensor of two dimensions makes a sparse table, and the
 * rest make dense ones.
 * @param tables  Each is "NAME", or "NAME=SOURCE" to rename it; ended by NULL. NULL for all.
 * @param options For every table, spelled as in a manifest: "rule=adagrad". Ended by NULL; may be NULL.
 */
TIL_API int til_ps_saved_import(const char *file, const char *dir, const char *const *tables,
                                const char *const *options, unsigned flags);

TIL_END_DECLS

#endif
