/* What can be done to a trial's job. Each may be called from its `on_frame`, and is added to its story. */
#ifndef TESTS_SIM_PS_FAULTS_H
#define TESTS_SIM_PS_FAULTS_H

#include "trial.h"

/* The default of `failover-timeout`. */
#define FAILOVER_TIMEOUT_NS SIM_S

/* With @silently its host is lost, so that nobody is told. */
void kill_process(struct trial *trial, struct sim_process *victim, bool silently);
void pause_process(struct trial *trial, struct sim_process *victim, uint64_t duration_ns);
/* Lose all that goes from one process to another. Either may be NULL, for all processes. */
void cut_path(struct trial *trial, struct sim_process *from, struct sim_process *to, uint64_t duration_ns);
/* After the delay, start a scheduler, or a server in a rank that is new or whose process has ended by then. */
void restart_scheduler(struct trial *trial, uint64_t delay_ns);
void start_server(struct trial *trial, uint32_t rank, uint64_t delay_ns);
/* Start the trial's guest, as a worker of a new rank or of a dead one's. */
void start_newcomer(struct trial *trial, uint32_t rank, uint64_t delay_ns);
/* As `tillite drain`, but ask only once. Returns the scheduler's answer: -EINPROGRESS if it has begun. */
int drain_server(struct trial *trial, uint32_t rank);
/* Run until every pause and cut is over, and every process has been started. */
void await_calm(struct trial *trial);

#endif
