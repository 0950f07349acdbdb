/*
 * Reports on a running stack, for any thread. The lcore writes counters with til_counter_add(), and the other reported
 * members with til_publish() or, when it connects or resets a queue pair, under til_stack.report_lock.
 */
#include "rc/qp.h"
#include <errno.h>
#include <tillite/counters.h>

#define QP_INFO(name, meaning) {#name, meaning, TIL_COUNTER_QP},
#define LINK_INFO(name, meaning) {#name, meaning, TIL_COUNTER_LINK},
#define STACK_INFO(name, meaning) {#name, meaning, TIL_COUNTER_STACK},

static const struct til_counter_info infos[] = {TIL_QP_COUNTERS(QP_INFO) TIL_LINK_COUNTERS(LINK_INFO)
                                                        TIL_STACK_COUNTERS(STACK_INFO)};

enum {
	FIRST_OF_LINK = sizeof(struct til_qp_counters) / sizeof(uint64_t),
	FIRST_OF_STACK = FIRST_OF_LINK + sizeof(struct til_link_counters) / sizeof(uint64_t),
	COUNT = sizeof(infos) / sizeof(infos[0]),
};

_Static_assert(COUNT <= TIL_MAX_COUNTERS, "struct til_counters holds every counter");

const struct til_counter_info *til_counter_info(unsigned index)
{
	return index < COUNT ? &infos[index] : NULL;
}

int til_counter_find(const char *name)
{
	for (int i = 0; i < COUNT; i++)
		if (!strcmp(infos[i].name, name))
			return i;
	return til_fail(-ENOENT, "there is no counter named \"%s\"", name);
}

static void add(void *totals, const void *counters, size_t size)
{
	for (size_t i = 0; i < size / sizeof(uint64_t); i++)
		((uint64_t *)totals)[i] += til_counter_read((const uint64_t *)counters + i);
}

void til_qp_retire(struct til_qp *qp)
{
	struct til_stack *stack = qp->stack;

	pthread_mutex_lock(&stack->report_lock);
	add(&stack->retired, &qp->counters, sizeof(qp->counters));
	til_table_remove(&stack->qps, qp->qp_num >> TIL_LCORE_BITS);
	pthread_mutex_unlock(&stack->report_lock);
}

void til_stack_read_counters(struct til_stack *stack, struct til_counters *counters)
{
	const struct til_qp *qp;

	*counters = (struct til_counters){0};
	pthread_mutex_lock(&stack->report_lock);
	add(counters->values, &stack->retired, sizeof(stack->retired));
	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		add(counters->values, &qp->counters, sizeof(qp->counters));
	for (unsigned i = 0; i < TIL_MAX_LINKS; i++)
		if (stack->links[i])
			add(counters->values + FIRST_OF_LINK, &stack->links[i]->counters,
			    sizeof(struct til_link_counters));
	pthread_mutex_unlock(&stack->report_lock);
	add(counters->values + FIRST_OF_STACK, &stack->counters, sizeof(stack->counters));
}

int til_link_read_counters(struct til_stack *stack, unsigned index, struct til_counters *counters)
{
	pthread_mutex_lock(&stack->report_lock);
	const struct til_link *link = index < TIL_MAX_LINKS ? stack->links[index] : NULL;

	pthread_mutex_unlock(&stack->report_lock);
	*counters = (struct til_counters){0};
	if (!link)
		return til_fail(-ENOENT, "link %u has never been up", index);
	add(counters->values + FIRST_OF_LINK, &link->counters, sizeof(link->counters));
	return 0;
}

static void report_locked(const struct til_qp *qp, struct til_qp_report *report)
{
	*report = (struct til_qp_report){
	        .qp_num = qp->qp_num,
	        .peer_qp_num = qp->peer_qp_num,
	        .peer = qp->peer,
	        .state = __atomic_load_n(&qp->state, __ATOMIC_RELAXED),
	        .path_mtu = qp->path_mtu,
	        .extensions = qp->selective ? TIL_EXTENSION_SELECTIVE_REPEAT : 0,
	        .link = __atomic_load_n(&qp->link_index, __ATOMIC_RELAXED),
	        .window = __atomic_load_n(&qp->requester.window, __ATOMIC_RELAXED),
	        .round_trip_ns = __atomic_load_n(&qp->congestion.smoothed_rtt_ns, __ATOMIC_RELAXED),
	};
	add(report->counters.values, &qp->counters, sizeof(qp->counters));
}

void til_qp_report(const struct til_qp *qp, struct til_qp_report *report)
{
	pthread_mutex_lock(&qp->stack->report_lock);
	report_locked(qp, report);
	pthread_mutex_unlock(&qp->stack->report_lock);
}

size_t til_stack_report_qps(struct til_stack *stack, struct til_qp_report *reports, size_t capacity)
{
	const struct til_qp *qp;

	pthread_mutex_lock(&stack->report_lock);
	size_t count = stack->qps.count;

	for (size_t at = 0, made = 0; made < capacity && (qp = til_table_next(&stack->qps, &at)); made++)
		report_locked(qp, &reports[made]);
	pthread_mutex_unlock(&stack->report_lock);
	return count;
}
