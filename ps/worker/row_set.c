/* Requests that count and list a sparse table's rows. */
#include "worker/state.h"

static int issue_count(struct til_ps_request *request)
{
	for (uint32_t shard = 0; shard < request->worker->options.shard_count; shard++) {
		struct ps_subrequest *sub = ps_subrequest_create(request, shard, PS_OP_COUNT, request->table->id);

		if (!sub)
			return -ENOMEM;
		sub->result = (uint64_t *)request->counts.data + shard;
		sub->rx.result_bytes = sizeof(uint64_t);
		ps_subrequest_send(sub);
	}
	return 0;
}

static void add_counts(struct til_ps_request *request)
{
	uint64_t *total = request->result;

	*total = 0;
	for (uint32_t shard = 0; !request->status && shard < request->worker->options.shard_count; shard++)
		*total += ((const uint64_t *)request->counts.data)[shard];
}

static int check_sparse(const struct til_ps_table *table)
{
	if (!ps_spec_is_sparse(&table->spec))
		return til_fail(-EINVAL, "table \"%s\" is dense, so it has no rows to count or list", table->spec.name);
	return 0;
}

int ps_prepare_count(struct til_ps_request *request, struct til_ps_table *table, uint64_t *count)
{
	static const struct ps_request_kind kind = {"a count of rows", issue_count, .end = add_counts};

	request->kind = &kind;
	request->table = table;
	request->result = count;
	if (check_sparse(table))
		return -EINVAL;
	return ps_buffer_reserve(&request->counts, request->worker->options.shard_count * sizeof(uint64_t));
}

static int issue_list(struct til_ps_request *request)
{
	struct ps_id_slice *slice = request->result;
	struct ps_subrequest *sub = ps_subrequest_create(request, slice->shard, PS_OP_LIST, request->table->id);

	if (!sub)
		return -ENOMEM;
	sub->header.count = slice->answer.cursor;
	sub->result = &slice->answer;
	ps_subrequest_send(sub);
	return 0;
}

static int begin_list_reply(struct ps_subrequest *sub, const struct ps_header *header,
                            const struct ps_parts_extension *parts)
{
	struct ps_id_slice *slice = sub->request->result;

	(void)parts;
	if (!header->bytes || header->bytes > sizeof(slice->answer) || header->bytes % sizeof(uint64_t))
		return til_fail(-EPROTO, "%s sent a malformed list of ids", sub->conn->shard->name);
	slice->count = header->bytes / sizeof(uint64_t) - 1;
	return 0;
}

int ps_prepare_list(struct til_ps_request *request, struct til_ps_table *table, struct ps_id_slice *slice)
{
	static const struct ps_request_kind kind = {"a listing of ids", issue_list, begin_list_reply};

	request->kind = &kind;
	request->table = table;
	request->result = slice;
	return check_sparse(table);
}
