/**
 * @file The control plane, for layers such as ps/ps.h: barriers among any roles, mail (short messages) between nodes,
 * and draining a server.
 */
#ifndef TILLITE_PS_CONTROL_H
#define TILLITE_PS_CONTROL_H

#include <tillite/ps.h>

TIL_BEGIN_DECLS

/**
 * Wait until @p calls callers, in all processes together, have named the same @p roles. 0 stands for one caller
 * per node and role. Servers keep serving meanwhile. @p timeout_ns 0 is the `timeout` setting.
 *
 * In an elastic job, if @p calls counts all the initial workers, the barrier does without one that has left, or that
 * has been lost and not replaced within `join-timeout`.
 */
TIL_API int til_ps_barrier_of(struct til_ps *ps, unsigned roles, unsigned calls, uint64_t timeout_ns);

/** Receives mail. It runs on the control thread and must not block. @p data is valid only during the call. */
typedef void til_ps_mail_fn(void *context, const void *data, size_t bytes);

/** Set the handler for mail. Mail that arrived before this call is delivered now, in order. */
TIL_API void til_ps_on_mail(struct til_ps *ps, til_ps_mail_fn *handler, void *context);
/** Send a copy of @p data through the scheduler to one node, perhaps this one. Mail keeps its order with barriers. */
TIL_API int til_ps_mail(struct til_ps *ps, enum til_ps_role role, int rank, const void *data, size_t bytes);

/** 0, or the job's failure as any call would return it. */
TIL_API int til_ps_status(struct til_ps *ps);
/** Whether that node is in the job now. */
TIL_API bool til_ps_is_present(struct til_ps *ps, enum til_ps_role role, int rank);
/** Whether this process took the rank of one that died. */
TIL_API bool til_ps_is_replacement(const struct til_ps *ps);
/** The job's `replicas`, which this process need not have been told. */
TIL_API int til_ps_replica_count(const struct til_ps *ps);

/**
 * Move every shard off server @p rank of a job with replicas; that server then ends as if the job had. The caller need
 * not be in the job: of @p settings (NULL for the environment's) only `scheduler`, `token` and `timeout` are used.
 *
 * @return 0 once the server has gone.
 * @retval -EINPROGRESS  It is still being drained after @p wait_ns. That goes on; a later call waits again, or fails
 *                       with -ENOENT if the server has gone meanwhile.
 * @retval -ENOENT       The job has no such server.
 * @retval -EBUSY        Fewer than two servers would stay.
 * @retval -EINVAL       The job has no replicas.
 * @retval -EACCES       The token is wrong.
 * @retval -EAGAIN       The job is still starting, or has ended.
 * @retval -ECONNREFUSED No scheduler answers.
 */
TIL_API int til_ps_drain(const struct til_settings *settings, int rank, uint64_t wait_ns);

TIL_END_DECLS

#endif
