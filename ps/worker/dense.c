/* Requests on dense tables: one subrequest for each shard that holds part of the table. */
#include "worker/state.h"

static uint32_t next_shard(const struct ps_worker *worker, uint32_t shard)
{
	return shard + 1 == worker->options.shard_count ? 0 : shard + 1;
}

static int issue_dense(struct til_ps_request *request)
{
	struct til_ps_table *table = request->table;
	const struct ps_worker *worker = request->worker;
	size_t size = ps_type_size(table->spec.options.type);
	uint32_t shard = table->first_shard;

	for (uint32_t i = 0; i < table->shard_span; i++, shard = next_shard(worker, shard)) {
		struct ps_range range =
		        i ? ps_table_range(&table->spec.options, table->id, shard, worker->options.shard_count)
		          : table->first_range;
		uint64_t offset = range.begin * size, bytes = (range.end - range.begin) * size;
		struct ps_subrequest *sub = ps_subrequest_create(request, shard, PS_OP_DENSE, table->id);

		if (!sub)
			return -ENOMEM;
		sub->header.flags = (uint8_t)request->operation;
		sub->header.round = table->pushes;
		if (request->changes_table) {
			sub->header.bytes = bytes;
			sub->body[0] = (struct til_ps_part){(uint8_t *)request->values + offset, bytes};
		}
		if (request->operation & TIL_PS_PULL)
			ps_subrequest_set_result(sub, (uint8_t *)request->result + offset, bytes);
		if (request->operation == TIL_PS_PULL)
			ps_observer_ask_for_round(sub);
		ps_subrequest_send(sub);
	}
	table->pushes += request->operation & TIL_PS_PUSH;
	return 0;
}

int ps_prepare_dense(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                     const void *values, void *result)
{
	static const struct ps_request_kind kind = {"a request", issue_dense};
	uint64_t bytes = table->spec.options.length * ps_type_size(table->spec.options.type);
	int status = ps_check_operation(table, false, operation);

	if (status)
		return status;
	if ((operation != TIL_PS_PULL && !values) || (operation & TIL_PS_PULL && !result))
		return til_fail(-EINVAL, "a request on table \"%s\" has a NULL buffer", table->spec.name);
	if (operation == TIL_PS_PUSH_PULL && values != result && ps_overlap(values, bytes, result, bytes))
		return til_fail(-EINVAL, "a push-pull on table \"%s\" needs buffers that are the same or apart",
		                table->spec.name);
	request->kind = &kind;
	request->table = table;
	request->operation = operation;
	request->changes_table = operation != TIL_PS_PULL;
	request->values = values;
	request->result = result;
	request->pushed_bytes = request->changes_table ? bytes : 0;
	request->pulled_bytes = operation & TIL_PS_PULL ? bytes : 0;
	if (!(table->spec.options.flags & TIL_PS_CHECK_FINITE) || !(operation & TIL_PS_PUSH))
		return 0;
	return ps_check_finite(table, values, table->spec.options.length);
}
