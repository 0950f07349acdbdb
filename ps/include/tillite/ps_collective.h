/**
 * @file Collectives among all workers or a group of them, and tensors from one worker to another.
 *
 * Every member must start the same collectives in the same order; several may run at once. Each call starts a request,
 * as til_ps_start() does. A collective may run in place: the smaller buffer may be this member's own part of the
 * larger. After a failure the result is undefined, including any input that was in it. A request may end with
 *   -ECONNABORTED  members made different calls, which fails the job; the error names both calls.
 *   -EPIPE         a member has left or died; the error names it. The group's later collectives fail too.
 */
#ifndef TILLITE_PS_COLLECTIVE_H
#define TILLITE_PS_COLLECTIVE_H

#include <tillite/ps.h>

TIL_BEGIN_DECLS

/** Integers wrap, and their mean is rounded towards zero. For TIL_PS_BOOL a sum is an OR, and a product an AND. */
enum til_ps_reduction {
	TIL_PS_REDUCE_SUM,
	TIL_PS_REDUCE_MEAN, /**< Not for TIL_PS_BOOL. */
	TIL_PS_REDUCE_MIN,
	TIL_PS_REDUCE_MAX,
	TIL_PS_REDUCE_PRODUCT,
	/* The bitwise ones are not for floats. */
	TIL_PS_REDUCE_BAND,
	TIL_PS_REDUCE_BOR,
	TIL_PS_REDUCE_BXOR
};

/* Among all workers */

TIL_API int til_ps_allreduce(struct til_ps *ps, const void *values, void *result, size_t count, enum til_ps_type type,
                             enum til_ps_reduction reduction, const struct til_ps_how *how,
                             struct til_ps_request **request);
/** Copy worker @p root's @p data into every other worker's. */
TIL_API int til_ps_broadcast(struct til_ps *ps, void *data, size_t bytes, int root, const struct til_ps_how *how,
                             struct til_ps_request **request);
/** @p result gets every worker's @p bytes, in rank order. */
TIL_API int til_ps_allgather(struct til_ps *ps, const void *data, size_t bytes, void *result,
                             const struct til_ps_how *how, struct til_ps_request **request);

/* In a group. Ranks are places in the group. A buffer that only the root uses is ignored on the other members. */

struct til_ps_group;

/**
 * Make a group. Only its members call this, and it sends nothing and does not wait. The k-th group that one member
 * opens with some @p ranks and @p name is the k-th that the others open with them. til_ps_close() also closes the
 * groups.
 * @param ranks The members' ranks in the job, in the group's order. NULL means all workers, and @p count is ignored.
 * @param name  May be NULL.
 */
TIL_API int til_ps_group_open(struct til_ps *ps, const int *ranks, int count, const char *name,
                              struct til_ps_group **group);
/** It must be the group's last call. Requests that have started still finish. Ignores NULL. */
TIL_API int til_ps_group_close(struct til_ps_group *group);
TIL_API int til_ps_group_rank(const struct til_ps_group *group);
TIL_API int til_ps_group_size(const struct til_ps_group *group);

TIL_API int til_ps_group_allreduce(struct til_ps_group *group, const void *values, void *result, size_t count,
                                   enum til_ps_type type, enum til_ps_reduction reduction, const struct til_ps_how *how,
                                   struct til_ps_request **request);
/** Only @p root gets the result. */
TIL_API int til_ps_group_reduce(struct til_ps_group *group, const void *values, void *result, size_t count,
                                enum til_ps_type type, enum til_ps_reduction reduction, int root,
                                const struct til_ps_how *how, struct til_ps_request **request);
/** @p values has a block of @p count elements for each member. Member i gets the reduction of everyone's block i. */
TIL_API int til_ps_group_reduce_scatter(struct til_ps_group *group, const void *values, void *result, size_t count,
                                        enum til_ps_type type, enum til_ps_reduction reduction,
                                        const struct til_ps_how *how, struct til_ps_request **request);
TIL_API int til_ps_group_broadcast(struct til_ps_group *group, void *data, size_t bytes, int root,
                                   const struct til_ps_how *how, struct til_ps_request **request);
TIL_API int til_ps_group_allgather(struct til_ps_group *group, const void *data, size_t bytes, void *result,
                                   const struct til_ps_how *how, struct til_ps_request **request);
/** The @p result of @p root gets every member's @p bytes, in rank order. */
TIL_API int til_ps_group_gather(struct til_ps_group *group, const void *data, size_t bytes, void *result, int root,
                                const struct til_ps_how *how, struct til_ps_request **request);
/** The @p data of @p root has @p bytes for each member, in rank order. */
TIL_API int til_ps_group_scatter(struct til_ps_group *group, const void *data, size_t bytes, void *result, int root,
                                 const struct til_ps_how *how, struct til_ps_request **request);
/**
 * @p data has send_bytes[i] for each member i, end to end, and @p result gets receive_bytes[i] from each. The two
 * arrays of sizes are copied. It cannot run in place.
 */
TIL_API int til_ps_group_alltoall(struct til_ps_group *group, const void *data, const size_t *send_bytes, void *result,
                                  const size_t *receive_bytes, const struct til_ps_how *how,
                                  struct til_ps_request **request);
/** It ends once every member has started it. */
TIL_API int til_ps_group_barrier(struct til_ps_group *group, const struct til_ps_how *how,
                                 struct til_ps_request **request);

/* From one worker to another */

#define TIL_PS_ANYONE (-1)

/** As til_ps_send(), to a member of the group, and with any @p tag in place of a name. */
TIL_API int til_ps_group_send(struct til_ps_group *group, int to, int tag, const void *data, size_t bytes,
                              const struct til_ps_how *how, struct til_ps_request **request);
/**
 * Receive the next message with that tag from member @p from, or from TIL_PS_ANYONE. If the message has another size
 * than @p bytes, it is dropped and the request ends with -EMSGSIZE.
 * @param sender Gets the sender's rank before the request ends. May be NULL.
 */
TIL_API int til_ps_group_receive(struct til_ps_group *group, int from, int tag, void *data, size_t bytes, int *sender,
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
