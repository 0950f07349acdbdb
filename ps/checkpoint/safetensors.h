/* How a table becomes tensors, and the header of a safetensors file that lists them. */
#ifndef PS_SAFETENSORS_H
#define PS_SAFETENSORS_H

#include "store/optimizer.h"

#include <jansson.h>
#include <tillite/ps_checkpoint_files.h>

/* The columns, and a sparse table's ids. */
#define PS_TENSORS_MAX (PS_COLUMNS_MAX + 1)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are stored as they lie in memory");

/* Describe the tensors of @items of a table. Returns how many there are. */
uint32_t ps_tensors_of(const struct ps_table_spec *spec, uint64_t items, struct til_ps_saved_tensor *tensors);

struct ps_safetensors {
	json_t *entries;
	uint64_t data_bytes;
	int status; /* The first error. */
};

void ps_safetensors_begin(struct ps_safetensors *header);
/* Its data follows the previous tensor's. It is called TABLE/TENSOR, or just TABLE if @bare. */
void ps_safetensors_add(struct ps_safetensors *header, const char *table, const struct til_ps_saved_tensor *tensor,
                        bool bare);
/* The bytes that precede the data, to free(). */
int ps_safetensors_end(struct ps_safetensors *header, char **bytes, size_t *size);

#endif
