/**
 * @file Counters of a stack, its links and its queue pairs. Any thread may read them while the stack runs.
 *
 * A counter's name lasts from release to release; its index does not.
 */
#ifndef TILLITE_COUNTERS_H
#define TILLITE_COUNTERS_H

#include <tillite/verbs.h>

/** Room enough for every counter. */
#define TIL_MAX_COUNTERS 128

TIL_BEGIN_DECLS

/** Where a counter is kept. A stack reports them all, summed over its links and over queue pairs live and gone. */
enum til_counter_scope {
	TIL_COUNTER_QP,
	TIL_COUNTER_LINK,
	TIL_COUNTER_STACK
};

struct til_counter_info {
	const char *name; /**< mlx5's, where it has one. Reasons for dropping a frame otherwise start with "drop_". */
	const char *meaning;
	enum til_counter_scope scope;
};

/** By index. Counters of another scope than the one read are zero. */
struct til_counters {
	uint64_t values[TIL_MAX_COUNTERS];
};

struct til_qp_report {
	uint32_t qp_num;
	uint32_t peer_qp_num;
	struct til_address peer;
	enum til_qp_state state;
	uint32_t path_mtu;
	uint32_t extensions;
	uint32_t link;
	uint32_t window;        /**< Packets. */
	uint64_t round_trip_ns; /**< 0 until measured. */
	struct til_counters counters;
};

/** @return NULL for the first index that is not a counter. */
TIL_API const struct til_counter_info *til_counter_info(unsigned index);
/** @return The index, or -ENOENT. */
TIL_API int til_counter_find(const char *name);

TIL_API void til_stack_read_counters(struct til_stack *stack, struct til_counters *counters);
/** @retval -ENOENT The link has never been up. */
TIL_API int til_link_read_counters(struct til_stack *stack, unsigned link, struct til_counters *counters);
TIL_API void til_qp_report(const struct til_qp *qp, struct til_qp_report *report);
/** Report on up to @p capacity queue pairs. @return How many the stack has. */
TIL_API size_t til_stack_report_qps(struct til_stack *stack, struct til_qp_report *reports, size_t capacity);

TIL_END_DECLS

#endif
