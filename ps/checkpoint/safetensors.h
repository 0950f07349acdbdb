/* How a table becomes tensors, and the header of a safetensors file that lists them. */
#ifndef PS_SAFETENSORS_H
#define PS_SAFETENSORS_H

#include "store/optimizer.h"

#include <jansson.h>
#include <tillite/ps_checkpoint_files.h>

/* The columns, a sparse table's ids, and a delta's deleted ids. */
#define PS_TENSORS_MAX (PS_COLUMNS_MAX + 2)
#define PS_HEADER_MAX_BYTES 100000000 /* The format's limit. */
/* An export describes each table in its metadata, under this prefix and the table's name. */
#define PS_EXPORT_KEY "tillite:"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are stored as they lie in memory");

/* From a name such as "F32". */
bool ps_dtype_parse(const char *text, enum til_ps_type *type);
/* Describe the tensors of @items of a table. Returns how many there are. */
uint32_t ps_tensors_of(const struct ps_table_spec *spec, uint64_t items, struct til_ps_saved_tensor *tensors);

/*
 * Gives tensors their offsets in a file's data, which may have no gaps. If @wide_bytes is 0 they lie in the order
 * given. Otherwise those with 8-byte elements fill the first @wide_bytes and the rest follow, so that every one is
 * aligned. Likewise, unless @narrow_offset is 0, those with 2-byte elements come last and start there.
 */
struct ps_tensor_cursor {
	uint64_t wide_bytes;
	uint64_t narrow_offset;
	uint64_t wide_used, rest_used, narrow_used;
};

uint64_t ps_tensor_place(struct ps_tensor_cursor *cursor, const struct til_ps_saved_tensor *tensor);

struct ps_safetensors {
	json_t *entries;
	struct ps_tensor_cursor cursor;
	uint64_t data_bytes;
	int status; /* The first error. */
};

/* @wide_bytes is as in struct ps_tensor_cursor. */
void ps_safetensors_begin(struct ps_safetensors *header, uint64_t wide_bytes);
/* List one more tensor. It is called TABLE/TENSOR, or just TABLE if @bare. */
void ps_safetensors_add(struct ps_safetensors *header, const char *table, const struct til_ps_saved_tensor *tensor,
                        bool bare);
/* The bytes that precede the data, to free(). */
int ps_safetensors_end(struct ps_safetensors *header, char **bytes, size_t *size);

#endif
