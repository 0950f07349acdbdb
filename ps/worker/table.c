/* Table handles, and what dense and sparse tables share: the check for non-finite values and the learning rate. */
#include "worker/state.h"

#include "store/reduce.h"
#include <tillite/ps_reader.h>

int ps_worker_table(struct ps_worker *worker, uint32_t id, const struct ps_table_spec *spec, bool restored,
                    struct til_ps_table **opened)
{
	uint32_t shards = worker->options.shard_count;
	struct til_ps_table *table, **tables;

	if (id >= PS_MAX_TABLES)
		return til_fail(-E2BIG, "a job holds at most %u tables", PS_MAX_TABLES);
	if (ps_buffer_reserve(&worker->tables, (id + 1) * sizeof(struct til_ps_table *)))
		return -ENOMEM;
	tables = worker->tables.data;
	while (worker->table_limit <= id)
		tables[worker->table_limit++] = NULL;
	if (tables[id]) {
		*opened = tables[id];
		return 0;
	}
	table = calloc(1, sizeof(*table));
	if (!table)
		return til_fail(-ENOMEM, "out of memory for table \"%s\"", spec->name);
	table->worker = worker;
	table->spec = *spec;
	table->id = id;
	table->restored = restored;
	TAILQ_INIT(&table->waiting);
	table->first_shard = id % shards;
	table->shard_span = shards;
	if (!ps_spec_is_sparse(spec)) {
		table->shard_span =
		        (uint32_t)til_min((spec->options.length - 1) / ps_chunk_length(&spec->options) + 1, shards);
		/* Workers begin a round together, and would otherwise all send to the same shard at the same time. */
		if (table->shard_span == shards)
			table->first_shard = (id + worker->options.rank) % shards;
		table->first_range = ps_table_range(&spec->options, id, table->first_shard, shards);
	}
	*opened = tables[id] = table;
	return 0;
}

bool til_ps_table_restored(const struct til_ps_table *table)
{
	return table->restored;
}

const struct til_ps_table_options *til_ps_table_describe(const struct til_ps_table *table)
{
	return &table->spec.options;
}

void *ps_table_host(const struct til_ps_table *table)
{
	return table->worker->options.context;
}

uint32_t ps_table_id(const struct til_ps_table *table)
{
	return table->id;
}

const struct ps_table_spec *ps_table_spec_of(const struct til_ps_table *table)
{
	return &table->spec;
}

bool ps_table_checks_values(const struct til_ps_table *table)
{
	return table->spec.options.flags & TIL_PS_CHECK_FINITE;
}

int ps_check_finite(const struct til_ps_table *table, const void *values, size_t count)
{
	size_t at;

	if (!ps_table_checks_values(table))
		return 0;
	if (ps_worker_is_device_memory(table->worker, values, 1))
		return til_fail(-EINVAL, "table \"%s\" has the option check_finite, which cannot read device memory",
		                table->spec.name);
	at = ps_find_non_finite(values, count, table->spec.options.type);
	return at == count ? 0
	                   : til_fail(-EDOM, "element %zu of a push to table \"%s\" is not finite; nothing was sent",
	                              at, table->spec.name);
}

static int issue_nothing(struct til_ps_request *request)
{
	(void)request;
	return 0;
}

int ps_prepare_turn(struct til_ps_request *request, struct til_ps_table *table)
{
	static const struct ps_request_kind kind = {"a drop", issue_nothing};

	request->kind = &kind;
	request->table = table;
	request->changes_table = true;
	return 0;
}

static int issue_rate(struct til_ps_request *request)
{
	for (uint32_t shard = 0; shard < request->worker->options.shard_count; shard++) {
		struct ps_subrequest *sub = ps_subrequest_create(request, shard, PS_OP_RATE, request->table->id);

		if (!sub)
			return -ENOMEM;
		memcpy(&sub->header.count, &request->learning_rate, sizeof(sub->header.count));
		ps_subrequest_send(sub);
	}
	return 0;
}

int ps_prepare_rate(struct til_ps_request *request, struct til_ps_table *table, double learning_rate)
{
	static const struct ps_request_kind kind = {"a change of learning rate", issue_rate};

	request->kind = &kind;
	request->table = table;
	request->changes_table = true;
	request->learning_rate = learning_rate;
	return ps_spec_check_learning_rate(&table->spec, learning_rate);
}
