/**
 * @file Collectives among all workers, and named tensors from one worker to another.
 *
 * Every worker starts the same collectives in the same order; several may run at once. Each call starts a request
 * as til_ps_start() does. The values may lie at their own place in @p result. After a failure the result is undefined,
 * and so are values that lie in it.
 */
#ifndef TILLITE_PS_COLLECTIVE_H
#define TILLITE_PS_COLLECTIVE_H

#include <tillite/ps.h>

TIL_BEGIN_DECLS

enum til_ps_reduction {
	TIL_PS_REDUCE_SUM,
	TIL_PS_REDUCE_MEAN,
	TIL_PS_REDUCE_MIN,
	TIL_PS_REDUCE_MAX
};

TIL_API int til_ps_allreduce(struct til_ps *ps, const void *values, void *result, size_t count, enum til_ps_type type,
                             enum til_ps_reduction reduction, const struct til_ps_how *how,
                             struct til_ps_request **request);
/** Copy worker @p root's @p data into every other worker's. */
TIL_API int til_ps_broadcast(struct til_ps *ps, void *data, size_t bytes, int root, const struct til_ps_how *how,
                             struct til_ps_request **request);
/** @p result gets every worker's @p bytes, in rank order. */
TIL_API int til_ps_allgather(struct til_ps *ps, const void *data, size_t bytes, void *result,
                             const struct til_ps_how *how, struct til_ps_request **request);

/** Leave a tensor for worker @p to. Those of one name, sender and priority are received in the order sent. */
TIL_API int til_ps_send(struct til_ps *ps, int to, const char *name, const void *data, size_t bytes,
                        const struct til_ps_how *how, struct til_ps_request **request);
/** Take the next tensor of that name from worker @p from. Once the request succeeds, free() @p *data when done. */
TIL_API int til_ps_receive(struct til_ps *ps, int from, const char *name, void **data, size_t *bytes,
                           const struct til_ps_how *how, struct til_ps_request **request);

TIL_END_DECLS

#endif
