/**
 * @file Checks the path to a peer step by step, and names the first to fail. Threading is as in verbs.h.
 *
 * Every tillite endpoint answers the last two steps by itself, while it is polled.
 */
#ifndef TILLITE_PATH_H
#define TILLITE_PATH_H

#include <tillite/stack.h>

TIL_BEGIN_DECLS

enum til_path_step {
	TIL_PATH_LINK,
	TIL_PATH_ROUTE,
	TIL_PATH_NEIGHBOUR, /**< Also fails when either end's address is in use twice. */
	TIL_PATH_ECHO,
	TIL_PATH_LARGEST_FRAME,
	TIL_PATH_CONNECTION,
	TIL_PATH_TRANSFER,
	TIL_PATH_STEPS,
};

enum til_path_verdict {
	TIL_PATH_SKIPPED, /**< It does not apply here, or an earlier step failed. */
	TIL_PATH_PASSED,
	TIL_PATH_FAILED,
};

struct til_path_result {
	const char *name; /**< As "largest frame". */
	enum til_path_verdict verdict;
	char text[TIL_ERROR_MAX]; /**< What was seen and, after a failure, the cure. */
};

struct til_path_check;

/** Start the check, which advances as the stack is polled. A step waits up to @p step_timeout_ns; 0 means 1 s. */
TIL_API int til_path_check_start(struct til_stack *stack, const struct til_address *peer, uint64_t step_timeout_ns,
                                 struct til_path_check **check);
/** A step's result, which lasts as long as @p check. NULL until the whole check is over. */
TIL_API const struct til_path_result *til_path_check_result(const struct til_path_check *check,
                                                            enum til_path_step step);
/** At any time, but before the stack is destroyed. */
TIL_API void til_path_check_destroy(struct til_path_check *check);

TIL_END_DECLS

#endif
