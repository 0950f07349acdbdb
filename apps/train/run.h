/* What any training loop needs around it: the job, its place in the data, a progress line and the final report. */
#ifndef TRAIN_RUN_H
#define TRAIN_RUN_H

#include "options.h"
#include "try.h"

#include <tillite/ps.h>

#define RUN_ANNEALING_STEPS 16

struct run {
	const struct options *options;
	struct til_ps *ps;
	uint64_t rank;
	uint64_t workers;
	uint64_t example_count;
	uint64_t steps_per_epoch;
	uint64_t step; /* The next one, counted over all epochs. */
	uint64_t step_count;

	uint64_t started_ns;
	uint64_t shown_ns;
	uint64_t trained_examples; /* By all workers, since the start or the restart. */
	double epoch_loss;         /* This worker's, summed. */
	uint64_t epoch_examples;
	char summary[256];
	double accuracy;
};

/* Join the job and find the step to start from. run_end() must follow, even after an error. */
int run_begin(struct run *run, const struct options *options, uint64_t example_count);
/* How many examples the current step has. Each worker takes those whose place, modulo the workers, is its rank. */
uint64_t run_batch_size(const struct run *run);
/* The learning rate's factor. It falls from 1 toward 0 over the whole run, once every RUN_ANNEALING_STEPS steps. */
double run_annealing(const struct run *run);
/* Go on to the next step. @loss is summed over this worker's examples. */
int run_finish_step(struct run *run, double loss);
/* After the last step. */
int run_finish_training(struct run *run);
/* Add up every worker's test results. */
int run_record_test(struct run *run, uint64_t correct, uint64_t tested);
/* Leave the job and report; or, if @status is an error, end the whole job with it. */
int run_end(struct run *run, int status);

int train_dense(const struct options *options);
int train_sparse(const struct options *options);

#endif
