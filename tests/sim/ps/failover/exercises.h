/* The steps of the exercises that exercises.c lists, and what they share. */
#ifndef TESTS_SIM_PS_EXERCISES_H
#define TESTS_SIM_PS_EXERCISES_H

#include "trial.h"

#define lane_assert(flight, holds, format, ...)                                                                        \
	trial_assert((flight)->lane->trial, holds, "%s, process %u, step %u: " format, (flight)->lane->exercise->name, \
	             (flight)->lane->rank, (flight)->step, ##__VA_ARGS__)

static inline uint32_t worker_count(const struct lane *lane)
{
	return lane->trial->options.job.workers;
}

static inline size_t element_count(const struct lane *lane)
{
	return lane->items * lane->spec.options.row_length;
}

/* exercises.c */

uint64_t draw(const struct flight *flight, uint64_t index);
struct til_ps_request *create_request(struct flight *flight);
void submit(const struct flight *flight, int prepared);
void start_operation(struct flight *flight, enum til_ps_operation operation, int priority);

/* counts.c */

void start_count(struct flight *flight);
void check_count(struct flight *flight);
void verify_count(struct lane *lane);

/* training.c */

void start_round(struct flight *flight);
void start_mixed(struct flight *flight);
void verify_refusals(struct lane *lane);
void start_evicting(struct flight *flight);
void check_evicting(struct flight *flight);
void verify_evictions(struct lane *lane);

/* coordination.c */

void start_next_collective(struct flight *flight);
void start_tensor(struct flight *flight);
void check_tensor(struct flight *flight);
void verify_no_tensor_is_left(struct lane *first);
void start_barrier(struct flight *flight);
void check_barrier(struct flight *flight);
void start_brief_table(struct flight *flight);
void check_brief_table(struct flight *flight);
void start_checkpoint(struct flight *flight);

#endif
