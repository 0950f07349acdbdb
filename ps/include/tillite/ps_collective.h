/**
 * @file Collectives among all workers, and named tensors from one worker to another.
 *
 * Every worker must start the same collectives in the same order; several may run at once. Each call starts a request,
 * as til_ps_start() does. A collective may run in place: the input may be this worker's own part of @p result. After a
 * failure the result is undefined, including any input that was in it.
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

/**
 * Send a tensor to worker @p to, without waiting for it to be received. Tensors with the same name, sender and priority
 * are received in the order sent.
 */
TIL_API int til_ps_send(struct til_ps *ps, int to, const char *name, const void *data, size_t bytes,
                        const struct til_ps_how *how, struct til_ps_request **request);
/** Receive the next tensor of that name from worker @p from. If the request succeeds, the caller must free() *data. */
TIL_API int til_ps_receive(struct til_ps *ps, int from, const char *name, void **data, size_t *bytes,
                           const struct til_ps_how *how, struct til_ps_request **request);

TIL_END_DECLS

#endif
