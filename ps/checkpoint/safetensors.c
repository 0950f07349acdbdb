#include "safetensors.h"

#include "file.h"

#include <errno.h>
#include <string.h>

static const char *const dtypes[] = {"F32", "F64", "F16", "BF16", "I32", "I64"};

bool ps_dtype_parse(const char *text, enum til_ps_type *type)
{
	for (*type = 0; *type < TIL_PS_INT64 && strcmp(text, dtypes[*type]) != 0;)
		++*type;
	/* Ids are unsigned, and some writers say so. */
	return !strcmp(text, dtypes[*type]) || !strcmp(text, "U64");
}

uint32_t ps_tensors_of(const struct ps_table_spec *spec, uint64_t items, struct til_ps_saved_tensor *tensors)
{
	struct ps_layout layout = ps_layout_of(spec);
	bool rowwise = ps_formula_of(spec) == PS_FORMULA_ROWWISE, sparse = ps_spec_is_sparse(spec);
	uint32_t count = 0;

	for (; count < layout.column_count; count++) {
		const struct ps_column *column = &layout.columns[count];
		bool has_rows = (rowwise ? count == 0 : sparse) &&
		                !(spec->options.expire_after && count == layout.column_count - 1);

		tensors[count] = (struct til_ps_saved_tensor){
		        .name = column->name,
		        .type = column->type,
		        .dimension_count = has_rows ? 2 : 1,
		        .shape = {items, has_rows ? column->length : 0},
		        .bytes = items * column->bytes,
		};
	}
	if (sparse)
		tensors[count++] =
		        (struct til_ps_saved_tensor){"ids", TIL_PS_INT64, 1, {items}, items * sizeof(uint64_t)};
	return count;
}

uint64_t ps_tensor_place(struct ps_tensor_cursor *cursor, const struct til_ps_saved_tensor *tensor)
{
	if (cursor->narrow_offset && ps_type_size(tensor->type) == sizeof(uint16_t)) {
		cursor->narrow_used += tensor->bytes;
		return cursor->narrow_offset + cursor->narrow_used - tensor->bytes;
	}

	bool is_wide = cursor->wide_bytes && ps_type_size(tensor->type) == sizeof(uint64_t);
	uint64_t offset = is_wide ? cursor->wide_used : cursor->wide_bytes + cursor->rest_used;

	*(is_wide ? &cursor->wide_used : &cursor->rest_used) += tensor->bytes;
	return offset;
}

/* Loaders built on PyTorch look for this format in the metadata. */
void ps_safetensors_begin(struct ps_safetensors *header, uint64_t wide_bytes)
{
	*header = (struct ps_safetensors){.entries = json_pack("{s:{s:s}}", "__metadata__", "format", "pt"),
	                                  .cursor.wide_bytes = wide_bytes};
	if (!header->entries)
		header->status = ps_fail_memory();
}

void ps_safetensors_add(struct ps_safetensors *header, const char *table, const struct til_ps_saved_tensor *tensor,
                        bool bare)
{
	json_int_t begin = (json_int_t)ps_tensor_place(&header->cursor, tensor),
	           end = begin + (json_int_t)tensor->bytes;
	char name[2 * TIL_PS_NAME_MAX];

	if (header->status)
		return;
	snprintf(name, sizeof(name), "%s%s%s", table, bare ? "" : "/", bare ? "" : tensor->name);
	if (json_object_get(header->entries, name)) {
		header->status = til_fail(
		        -EEXIST, "the name \"%s\" would stand twice in one file; leave out table \"%s\"", name, table);
		return;
	}

	json_t *shape = json_pack(tensor->dimension_count == 2 ? "[II]" : "[I]", (json_int_t)tensor->shape[0],
	                          (json_int_t)tensor->shape[1]);

	if (json_object_set_new(header->entries, name,
	                        json_pack("{s:s, s:o, s:[II]}", "dtype", dtypes[tensor->type], "shape", shape,
	                                  "data_offsets", begin, end)))
		header->status = ps_fail_memory();
	header->data_bytes += tensor->bytes;
}

static int encode(const char *text, char **bytes, size_t *size)
{
	uint64_t length = strlen(text), padded = (length + 7) / 8 * 8;

	if (padded > PS_HEADER_MAX_BYTES)
		return til_fail(-E2BIG, "there are more tables than the header of a safetensors file can list");
	*size = sizeof(padded) + padded;
	*bytes = malloc(*size);
	if (!*bytes)
		return ps_fail_memory();
	memset(mempcpy(mempcpy(*bytes, &padded, sizeof(padded)), text, length), ' ', padded - length);
	return 0;
}

int ps_safetensors_end(struct ps_safetensors *header, char **bytes, size_t *size)
{
	char *text = header->status ? NULL : json_dumps(header->entries, JSON_COMPACT);

	if (!header->status)
		header->status = text ? encode(text, bytes, size) : ps_fail_memory();
	free(text);
	json_decref(header->entries);
	return header->status;
}
