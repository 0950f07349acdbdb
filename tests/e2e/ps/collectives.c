#include "scenarios.h"

static void allreduce(struct til_ps *ps, size_t count)
{
	int workers = til_ps_worker_count(ps);
	double *sums = zeros(count, sizeof(double));
	int32_t *own = zeros(count, sizeof(int32_t)), *largest = zeros(count, sizeof(int32_t));
	struct til_ps_request *requests[2];

	for (size_t i = 0; i < count; i++)
		sums[i] = own[i] = (int32_t)i + til_ps_rank(ps);
	OK(til_ps_allreduce(ps, sums, sums, count, TIL_PS_FLOAT64, TIL_PS_REDUCE_MEAN, NULL, &requests[0]));
	OK(til_ps_allreduce(ps, own, largest, count, TIL_PS_INT32, TIL_PS_REDUCE_MAX, NULL, &requests[1]));
	OK(til_ps_wait(requests[1]));
	OK(til_ps_wait(requests[0]));
	for (size_t i = 0; i < count; i++)
		EXPECT(sums[i] == (double)i + (workers - 1) / 2.0 && largest[i] == (int32_t)i + workers - 1);
	free(sums);
	free(own);
	free(largest);
}

static void gather_and_broadcast(struct til_ps *ps, size_t bytes)
{
	size_t workers = (size_t)til_ps_worker_count(ps);
	char *own = zeros(bytes, 1), *all = zeros(workers, bytes);
	struct til_ps_request *request;

	memset(own, 'a' + til_ps_rank(ps), bytes);
	OK(til_ps_allgather(ps, own, bytes, all, NULL, &request));
	OK(til_ps_wait(request));
	for (size_t i = 0; i < workers * bytes; i++)
		EXPECT(all[i] == (char)('a' + i / bytes));
	OK(til_ps_broadcast(ps, own, bytes, (int)workers - 1, NULL, &request));
	OK(til_ps_wait(request));
	EXPECT(!memcmp(own, all + (workers - 1) * bytes, bytes));
	free(own);
	free(all);
}

static void pass_round_the_ring(struct til_ps *ps)
{
	int workers = til_ps_worker_count(ps), rank = til_ps_rank(ps), before = (rank + workers - 1) % workers;
	size_t own_bytes = 1 + (size_t)rank * 100000, bytes;
	char *own = memset(zeros(own_bytes, 1), rank + 1, own_bytes);
	struct til_ps_request *sending, *receiving;
	void *received;

	OK(til_ps_receive(ps, before, "activations", &received, &bytes, NULL, &receiving));
	OK(til_ps_send(ps, (rank + 1) % workers, "activations", own, own_bytes, NULL, &sending));
	OK(til_ps_wait(receiving));
	OK(til_ps_wait(sending));
	EXPECT(bytes == 1 + (size_t)before * 100000 && ((char *)received)[bytes - 1] == before + 1);
	free(received);
	free(own);
}

void collectives(void)
{
	static const size_t counts[] = {1, 1000, 5000, 200003};
	struct til_ps *ps = join(0);
	struct til_ps_request *empty;

	for (size_t i = 0; i < sizeof(counts) / sizeof(counts[0]); i++) {
		allreduce(ps, counts[i]);
		gather_and_broadcast(ps, counts[i]);
	}
	OK(til_ps_allreduce(ps, NULL, NULL, 0, TIL_PS_FLOAT32, TIL_PS_REDUCE_SUM, NULL, &empty));
	OK(til_ps_wait(empty));
	pass_round_the_ring(ps);
	OK(til_ps_close(ps));
}
