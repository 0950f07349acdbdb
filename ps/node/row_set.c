/* The public calls that delete, count and list a sparse table's rows. */
#include "node/node.h"

#include "protocol/buffer.h"

int til_ps_delete_rows(struct til_ps_table *table, const uint64_t *ids, size_t count)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	if (status)
		return status;

	struct til_progress *progress = ((struct til_ps *)ps_table_host(table))->loops->progress;

	/* The loop keeps running while the ids are sorted by shard. */
	til_progress_unlock(progress);
	status = ps_prepare_delete(request, table, ids, count);
	til_progress_lock(progress);
	return ps_node_run(request, status);
}

int til_ps_count_rows(struct til_ps_table *table, uint64_t *count)
{
	struct til_ps_request *request;
	int status = count ? ps_node_begin_on(table, &request)
	                   : til_fail(-EINVAL, "til_ps_count_rows() needs somewhere to put the count");

	return status || !count ? status : ps_node_run(request, ps_prepare_count(request, table, count));
}

static int list_shard(struct til_ps_table *table, uint32_t shard, struct ps_buffer *ids, size_t *count)
{
	struct ps_id_slice slice = {.shard = shard, .answer.cursor = UINT64_MAX};
	struct til_ps_request *request;
	int status;

	do {
		if ((status = ps_node_begin_on(table, &request)) ||
		    (status = ps_node_run(request, ps_prepare_list(request, table, &slice))) ||
		    (status = ps_buffer_reserve(ids, (*count + slice.count + 1) * sizeof(uint64_t))))
			return status;
		memcpy((uint64_t *)ids->data + *count, slice.answer.ids, slice.count * sizeof(uint64_t));
		*count += slice.count;
	} while (slice.answer.cursor);
	return 0;
}

static int compare_ids(const void *left, const void *right)
{
	uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;

	return (one > other) - (one < other);
}

/* A shard gives an id twice if its row moves during the listing. Returns how many are distinct. */
static size_t sort_distinct(uint64_t *ids, size_t count)
{
	size_t distinct = 0;

	qsort(ids, count, sizeof(*ids), compare_ids);
	for (size_t i = 0; i < count; i++)
		if (!distinct || ids[i] != ids[distinct - 1])
			ids[distinct++] = ids[i];
	return distinct;
}

int til_ps_list_ids(struct til_ps_table *table, uint64_t **ids, size_t *count)
{
	struct ps_buffer found = {0};
	size_t found_count = 0;
	uint32_t shard = 0;
	int status;

	if (!ids || !count)
		return til_fail(-EINVAL, "til_ps_list_ids() needs somewhere to put the ids and their count");
	do
		status = list_shard(table, shard, &found, &found_count);
	while (!status && ++shard < ((struct til_ps *)ps_table_host(table))->shard_count);
	if (status)
		ps_buffer_free(&found);
	*ids = found.data;
	*count = found.data ? sort_distinct(found.data, found_count) : 0;
	return status;
}
