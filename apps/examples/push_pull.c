/*
 * Synchronous SGD on the server, then an allreduce.
 *
 *   cc push_pull.c $(pkg-config --cflags --libs tillite-ps) -o push_pull
 *   tillite run -w 2 -s 1 -- ./push_pull
 */
#include <stdio.h>
#include <tillite/ps_collective.h>

/* Each worker pulls the weight toward its own rank, so together they find the ranks' mean. */
static int train(struct til_ps *ps)
{
	struct til_ps_table_options options = {
	        .size = sizeof(options),
	        .name = "weight",
	        .length = 1,
	        .flags = TIL_PS_AVERAGE,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_SGD, 0.5),
	};
	struct til_ps_table *table;
	struct til_ps_request *request;
	float weight = 0, gradient = 0, loss;
	int status = til_ps_table_open(ps, &options, &table);

	for (int step = 0; status == 0 && step < 30; step++) {
		gradient = weight - (float)til_ps_rank(ps);
		status = til_ps_push_pull(table, &gradient, &weight);
	}
	loss = gradient * gradient / 2;
	if (status == 0)
		status = til_ps_allreduce(ps, &loss, &loss, 1, TIL_PS_FLOAT32, TIL_PS_REDUCE_MEAN, NULL, &request);
	if (status == 0)
		status = til_ps_wait(request);
	if (status == 0 && til_ps_rank(ps) == 0)
		printf("weight %.3f, loss %.3f\n", weight, loss);
	return status;
}

int main(void)
{
	struct til_ps *ps;
	int status = til_ps_open(NULL, &ps);

	if (status == 0) {
		if (train(ps))
			til_ps_fail(ps, til_last_error());
		status = til_ps_close(ps);
	}
	if (status)
		fprintf(stderr, "push_pull: %s\n", til_last_error());
	return status != 0;
}
