/* Reading a safetensors file that anyone may have written, as the items of tables. */
#ifndef PS_INPUT_H
#define PS_INPUT_H

#include "manifest.h"
#include "store/frozen.h"

struct ps_input {
	struct ps_file file;
	json_t *header;
	uint64_t data_offset;
};

struct ps_input_tensor {
	const char *name; /* NULL if the file has none. */
	enum til_ps_type type;
	size_t dimension_count;
	uint64_t rows; /* Its first dimension. */
	uint64_t elements;
	uint64_t offset; /* In the file. */
};

/* The tensors that fill one table. */
struct ps_input_table {
	const struct ps_input *input;
	const struct ps_table_spec *spec;
	struct ps_layout layout;
	struct ps_input_tensor columns[PS_COLUMNS_MAX];
	struct ps_input_tensor ids; /* Without it, a sparse table's ids count from 0. */
	uint64_t item_count;
	uint64_t items_read;
	/* Those of the exported table if its optimizer's state is read; otherwise 0, and the rate in @spec. */
	uint64_t steps;
	double learning_rate;
};

/* Call ps_input_close() even if it fails. */
int ps_input_open(struct ps_input *input, const char *path);
void ps_input_close(struct ps_input *input);
/* The values that go by @name: NAME/values, NAME or NAME.weight. */
int ps_input_find_values(const struct ps_input *input, const char *name, struct ps_input_tensor *values);
/* Whether the file has the tensor NAME/@part, or any of an optimizer's under that name. */
bool ps_input_has(const struct ps_input *input, const char *name, const char *part);
bool ps_input_has_state(const struct ps_input *input, const char *name);
/* What an export says of table @name, or NULL. The caller releases it. */
json_t *ps_input_description(const struct ps_input *input, const char *name);
/* Check that what goes by @name fits @spec. @flags are enum til_ps_import_flags. */
int ps_input_select(const struct ps_input *input, const char *name, const struct ps_table_spec *spec, unsigned flags,
                    struct ps_input_table *table);
/* Fill @block with the next items, in the table's types. Returns 1, 0 once all have been read, or an error. */
int ps_input_read(struct ps_input_table *table, struct ps_item_block *block);

#endif
