/* Deleting, counting and listing rows, and dropping tables. */
#include "scenarios.h"

enum {
	IDS = 50000,
	DENSE_LENGTH = 1 << 20
};

void row_life(void)
{
	struct til_ps *ps = join(TIL_PS_WORKER);
	struct til_ps_table *table =
	        open_table(ps, "rows", (struct til_ps_table_options){.row_length = 1, .admit_after = 2});
	struct til_ps_table *dense = open_table(ps, "dense", (struct til_ps_table_options){.length = 1});
	uint64_t *ids = zeros(IDS, sizeof(*ids)), *listed, rows;
	float *values = zeros(IDS, sizeof(*values));
	size_t count;

	for (size_t i = 0; i < IDS; i++) {
		ids[i] = i << 48;
		values[i] = 1;
	}
	OK(til_ps_push_rows(table, ids, IDS, values));
	OK(til_ps_list_ids(table, &listed, &count));
	EXPECT(count == 0);
	free(listed);
	OK(til_ps_push_rows(table, ids, IDS, values));
	OK(til_ps_delete_rows(table, ids, IDS / 2));
	OK(til_ps_delete_rows(table, NULL, 0));
	OK(til_ps_read_rows(table, ids, IDS, values));
	EXPECT(values[IDS / 2 - 1] == 0 && values[IDS / 2] == (float)til_ps_worker_count(ps));
	OK(til_ps_count_rows(table, &rows));
	OK(til_ps_list_ids(table, &listed, &count));
	EXPECT(rows == IDS / 2 && count == rows && !memcmp(listed, ids + IDS / 2, count * sizeof(*ids)));

	FAILS(til_ps_delete_rows(table, NULL, 1), -EINVAL, "NULL");
	FAILS(til_ps_count_rows(table, NULL), -EINVAL, "somewhere");
	FAILS(til_ps_list_ids(table, NULL, NULL), -EINVAL, "somewhere");
	FAILS(til_ps_delete_rows(dense, ids, 1), -EINVAL, "dense");
	FAILS(til_ps_count_rows(dense, &rows), -EINVAL, "dense");
	FAILS(til_ps_start(dense, TIL_PS_READ, NULL, values, NULL, NULL), -EINVAL, "dense");
	EXPECT(til_ps_table_drop(NULL) == -EINVAL);
	OK(til_ps_close(ps));
	free(listed);
	free(values);
	free(ids);
}

/* Worker 0 drops the table while the others' requests stream, or wait for its part of a round. */
static void drop_in_use(struct til_ps *ps, struct til_ps_table_options options, const uint64_t *ids, float *values)
{
	struct til_ps_table *table = open_table(ps, "reused", options);
	int status = 0;

	memset(values, 0, DENSE_LENGTH * sizeof(*values));
	OK(options.length ? til_ps_push_pull(table, values, values) : til_ps_push_rows(table, ids, IDS, values));
	EXPECT(values[0] == (options.length ? options.initial_mean : 0));
	OK(til_ps_barrier(ps));
	while (til_ps_rank(ps) && !status) {
		status = options.length ? til_ps_push_pull(table, values, values)
		                        : til_ps_push_rows(table, ids, IDS, values);
		if (!status && !options.length)
			status = til_ps_delete_rows(table, ids, IDS);
	}
	if (status)
		FAILS(status, -ENOENT, "\"reused\" has been dropped");
	OK(til_ps_table_drop(table));
	FAILS(til_ps_set_learning_rate(table, 1), -ENOENT, "\"reused\" has been dropped");
}

void dropped_tables(void)
{
	struct til_ps *ps = join(TIL_PS_WORKER);
	uint64_t *ids = zeros(IDS, sizeof(*ids));
	float *values = zeros(DENSE_LENGTH, sizeof(*values));

	for (size_t i = 0; i < IDS; i++)
		ids[i] = i;
	for (int turn = 0; turn < 12; turn++)
		drop_in_use(ps,
		            (struct til_ps_table_options){.length = turn % 2 ? DENSE_LENGTH : 0,
		                                          .row_length = 4,
		                                          .consistency = (enum til_ps_consistency)(turn % 3),
		                                          .staleness = 1,
		                                          .initial_mean = turn},
		            ids, values);
	OK(til_ps_close(ps));
	free(values);
	free(ids);
}
