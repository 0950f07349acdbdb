/* Filling a table of a running job from a safetensors file, a slice at a time. */
#include "node/node.h"

#include "checkpoint/input.h"
#include "protocol/layout.h"

/* The file's only tensor needs no name, as in the state of one nn.Embedding. */
static const char *default_name(const struct ps_input *input, const struct ps_table_spec *spec)
{
	bool has_metadata = json_object_get(input->header, "__metadata__");

	return json_object_size(input->header) == 1u + has_metadata && json_object_get(input->header, "weight")
	               ? "weight"
	               : spec->name;
}

/* Each shard gets about as much at a time as it would in one batch of a push. */
static uint64_t slice_items(const struct til_ps *ps, const struct ps_input_table *input)
{
	if (!ps_spec_is_sparse(input->spec))
		return PS_CHUNK_BYTES / input->layout.item_bytes + 1;
	return (uint64_t)ps_batch_rows(input->layout.item_bytes) * ps->shard_count;
}

static int send_slices(struct til_ps_table *table, struct ps_input_table *input, char *dense_values)
{
	const struct til_ps *ps = ps_table_host(table);
	struct ps_import_prefix prefix = {.steps = input->steps};
	struct til_ps_request *request;
	struct ps_item_block block;
	int status = ps_item_block_init(&block, input->spec, input->item_count);

	block.capacity = til_min(block.capacity, slice_items(ps, input));
	while (!status && (status = ps_input_read(input, &block)) > 0) {
		size_t bytes = input->layout.columns[0].bytes;

		if (dense_values)
			memcpy(dense_values + prefix.first_item * bytes, block.columns[0], block.count * bytes);
		status = ps_member_is_interrupted(ps->member) ? til_fail(-EINTR, "interrupted")
		                                              : ps_node_begin_on(table, &request);
		if (!status)
			status = ps_node_run(request, ps_prepare_import(request, table, &prefix, &block));
		prefix = (struct ps_import_prefix){.first_item = prefix.first_item + block.count};
	}
	ps_item_block_free(&block);
	return status;
}

static int send_table(struct til_ps_table *table, struct ps_input_table *input)
{
	char *values = NULL;

	if (ps_imports_values_by_set(&input->spec->options) &&
	    !(values = malloc(input->item_count * input->layout.columns[0].bytes)))
		return til_fail(-ENOMEM, "no memory for the values of table \"%s\"", input->spec->name);

	int status = send_slices(table, input, values);

	if (!status && values)
		status = til_ps_set(table, values);
	free(values);
	return status;
}

int til_ps_import(struct til_ps_table *table, const char *file, const char *name, unsigned flags)
{
	struct ps_input_table selected;
	struct ps_input input;
	int status = ps_node_check(table ? ps_table_host(table) : NULL, TIL_PS_WORKER);

	if (status)
		return status;
	if (!file)
		return til_fail(-EINVAL, "til_ps_import() needs a file");

	const struct ps_table_spec *spec = ps_table_spec_of(table);

	status = ps_input_open(&input, file);
	if (!status)
		status = ps_input_select(&input, name ? name : default_name(&input, spec), spec, flags, &selected);
	if (!status)
		status = send_table(table, &selected);
	ps_input_close(&input);
	return status;
}
