/* Preloaded into tillite-bench, it spoils results, which the benchmark's checks must notice. */
#include <dlfcn.h>
#include <tillite/ps_collective.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int spoil(int status, void *result)
{
	((float *)result)[5] += 0.5f;
	return status;
}

int til_ps_push_pull(struct til_ps_table *table, const void *values, void *result)
{
	return spoil(REAL(til_ps_push_pull)(table, values, result), result);
}

int til_ps_pull(struct til_ps_table *table, void *result)
{
	return spoil(REAL(til_ps_pull)(table, result), result);
}

int til_ps_pull_rows(struct til_ps_table *table, const uint64_t *ids, size_t count, void *rows)
{
	return spoil(REAL(til_ps_pull_rows)(table, ids, count, rows), rows);
}

/* The first push-pull that is started is applied twice. */
int til_ps_start(struct til_ps_table *table, enum til_ps_operation operation, const void *values, void *result,
                 const struct til_ps_how *how, struct til_ps_request **request)
{
	static unsigned push_pulls;
	int status = operation == TIL_PS_PUSH_PULL && !push_pulls++ ? til_ps_push(table, values) : 0;

	return status ? status : REAL(til_ps_start)(table, operation, values, result, how, request);
}

int til_ps_allreduce(struct til_ps *ps, const void *values, void *result, size_t count, enum til_ps_type type,
                     enum til_ps_reduction reduction, const struct til_ps_how *how, struct til_ps_request **request)
{
	return REAL(til_ps_allreduce)(ps, values, result, count - 1, type, reduction, how, request);
}
