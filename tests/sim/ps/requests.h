/* Starting requests in a simulated job, and what to expect of them. */
#ifndef TESTS_SIM_PS_REQUESTS_H
#define TESTS_SIM_PS_REQUESTS_H

#include "ps_job.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define TIME_LIMIT (100 * SIM_S)
#define ROUGH_NETWORK ((struct sim_faults){.loss = 0.03, .duplication = 0.03, .reordering = 0.05, .corruption = 0.01})

#define expect_success(job, request)                                                                                   \
	cr_assert_eq(sim_job_wait(job, request, TIME_LIMIT), 0, "the request failed: %s", til_last_error())
#define expect_running(job, request)                                                                                   \
	cr_assert_eq(sim_job_wait(job, request, 10 * SIM_MS), -EAGAIN, "the request ended early: %s", til_last_error())
#define expect_failure(job, request, error, words)                                                                     \
	do {                                                                                                           \
		cr_assert_eq(sim_job_wait(job, request, TIME_LIMIT), error, "another outcome: %s", til_last_error());  \
		cr_assert(strstr(til_last_error(), words), "\"%s\" lacks \"%s\"", til_last_error(), words);            \
	} while (0)

static inline struct til_ps_request *new_request(struct sim_job *job, uint32_t rank)
{
	return ps_request_create(job->workers[rank]->worker);
}

static inline struct ps_worker *worker_of(const struct til_ps_table *table)
{
	return ((struct til_ps *)ps_table_host(table))->loops->worker;
}

static inline struct til_ps_request *start_dense(struct til_ps_table *table, enum til_ps_operation operation,
                                                 const void *values, void *result, const struct til_ps_how *how)
{
	struct til_ps_request *request = ps_request_create(worker_of(table));

	return sim_job_submit(request, ps_prepare_dense(request, table, operation, values, result), how);
}

static inline struct til_ps_request *start_rows(struct til_ps_table *table, enum til_ps_operation operation,
                                                const uint64_t *ids, size_t count, const void *rows, void *result,
                                                const struct til_ps_how *how)
{
	struct til_ps_request *request = ps_request_create(worker_of(table));

	return sim_job_submit(request, ps_prepare_rows(request, table, operation, ids, count, rows, result), how);
}

static inline struct til_ps_request *start_collective(struct sim_job *job, uint32_t rank, struct til_ps_group *group,
                                                      struct ps_collective_arguments arguments,
                                                      const struct til_ps_how *how)
{
	struct til_ps_request *request = new_request(job, rank);

	return sim_job_submit(request, ps_prepare_collective(request, group, &arguments), how);
}

#endif
