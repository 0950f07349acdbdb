/* The public calls on tables. */
#include "node/node.h"

#include <string.h>
#include <tillite/ps_reader.h>

int til_ps_table_open(struct til_ps *ps, const struct til_ps_table_options *options, struct til_ps_table **table)
{
	int status = ps_node_check(ps, TIL_PS_WORKER), restored;
	struct ps_table_spec spec;
	uint32_t id;

	if (status)
		return status;
	if (!options || !table)
		return til_fail(-EINVAL, "til_ps_table_open() needs options, and somewhere to put the handle");
	status = ps_spec_from_options(options, &spec);
	if (status)
		return status;
	restored = ps_member_open_table(ps->member, &spec, &id);
	if (restored < 0)
		return restored;
	til_progress_lock(ps->loops->progress);
	status = ps_worker_table(ps->loops->worker, id, &spec, restored, table);
	til_progress_unlock(ps->loops->progress);
	return status;
}

int til_ps_table_drop(struct til_ps_table *table)
{
	struct til_ps_request *request;
	int status = ps_node_begin(table ? ps_table_host(table) : NULL, &request);

	if (!status)
		status = ps_node_run(request, ps_prepare_turn(request, table));
	/* -EPIPE says that the table's rounds are out of step, which is no reason to keep it. */
	if (status && status != -EPIPE)
		return status;
	return ps_member_drop_table(((struct til_ps *)ps_table_host(table))->member, ps_table_id(table));
}

int til_ps_table_find(struct til_ps *ps, const char *name, uint64_t wait_ns, struct til_ps_table **table)
{
	int status = ps_node_check(ps, TIL_PS_READER);
	struct ps_served_table found;

	if (status)
		return status;
	if (!name || !table)
		return til_fail(-EINVAL, "til_ps_table_find() needs a name, and somewhere to put the handle");
	if (!*name || strnlen(name, TIL_PS_NAME_MAX) == TIL_PS_NAME_MAX)
		return til_fail(-EINVAL, "a table has a name of 1 to %d bytes", TIL_PS_NAME_MAX - 1);
	status = ps_member_find_table(ps->member, name, wait_ns, &found);
	if (status)
		return status;
	til_progress_lock(ps->loops->progress);
	status = ps_worker_table(ps->loops->worker, found.id, &found.spec, false, table);
	til_progress_unlock(ps->loops->progress);
	return status;
}

/* These two drop the lock while they scan the caller's values, so that the loop keeps running meanwhile. */
static int prepare_dense(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                         const void *values, void *result)
{
	if (!ps_table_checks_values(table))
		return ps_prepare_dense(request, table, operation, values, result);
	struct ps_loop *loop = ((struct til_ps *)ps_table_host(table))->loops;

	til_progress_unlock(loop->progress);
	int status = ps_prepare_dense(request, table, operation, values, result);

	til_progress_lock(loop->progress);
	return status;
}

static int prepare_rows(struct til_ps_request *request, struct til_ps_table *table, enum til_ps_operation operation,
                        const uint64_t *ids, size_t count, const void *rows, void *result)
{
	struct ps_loop *loop = ((struct til_ps *)ps_table_host(table))->loops;
	int status;

	til_progress_unlock(loop->progress);
	status = ps_prepare_rows(request, table, operation, ids, count, rows, result);
	til_progress_lock(loop->progress);
	return status;
}

int til_ps_set_learning_rate(struct til_ps_table *table, double learning_rate)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	return status ? status : ps_node_run(request, ps_prepare_rate(request, table, learning_rate));
}

static int run_dense(struct til_ps_table *table, enum til_ps_operation operation, const void *values, void *result)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	return status ? status : ps_node_run(request, prepare_dense(request, table, operation, values, result));
}

int til_ps_push(struct til_ps_table *table, const void *values)
{
	return run_dense(table, TIL_PS_PUSH, values, NULL);
}

int til_ps_pull(struct til_ps_table *table, void *result)
{
	return run_dense(table, TIL_PS_PULL, NULL, result);
}

int til_ps_push_pull(struct til_ps_table *table, const void *values, void *result)
{
	return run_dense(table, TIL_PS_PUSH_PULL, values, result);
}

int til_ps_set(struct til_ps_table *table, const void *values)
{
	return run_dense(table, TIL_PS_SET, values, NULL);
}

static int run_rows(struct til_ps_table *table, enum til_ps_operation operation, const uint64_t *ids, size_t count,
                    const void *rows, void *result)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	return status ? status
	              : ps_node_run(request, prepare_rows(request, table, operation, ids, count, rows, result));
}

int til_ps_push_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, const void *rows)
{
	return run_rows(table, TIL_PS_PUSH, ids, count, rows, NULL);
}

int til_ps_pull_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, void *rows)
{
	return run_rows(table, TIL_PS_PULL, ids, count, NULL, rows);
}

int til_ps_read_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, void *rows)
{
	return run_rows(table, TIL_PS_READ, ids, count, NULL, rows);
}

int til_ps_start(struct til_ps_table *table, enum til_ps_operation operation, const void *values, void *result,
                 const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	if (status)
		return status;
	return ps_node_launch(request, prepare_dense(request, table, operation, values, result), how, handle);
}

int til_ps_start_rows(struct til_ps_table *table, enum til_ps_operation operation, const uint64_t *ids, size_t count,
                      const void *rows, void *result, const struct til_ps_how *how, struct til_ps_request **handle)
{
	struct til_ps_request *request;
	int status = ps_node_begin_on(table, &request);

	if (status)
		return status;
	return ps_node_launch(request, prepare_rows(request, table, operation, ids, count, rows, result), how, handle);
}
