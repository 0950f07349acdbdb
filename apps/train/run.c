#include "run.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <tillite/ps_checkpoint.h>
#include <tillite/ps_collective.h>
#include <unistd.h>

/* Saved in each checkpoint. A step names the same examples only if the example count and batch size are unchanged. */
struct position {
	uint64_t step;
	uint64_t example_count;
	uint64_t batch;
};

/* Find the step to start from. Worker 0 broadcasts it, so that a job may resume with more workers than it had. */
static int resume(struct run *run)
{
	struct position position = {0, run->example_count, run->options->batch};
	struct til_ps_request *request;
	const void *saved;

	if (til_ps_restored_position(run->ps, &saved) == sizeof(position))
		memcpy(&position, saved, sizeof(position));
	TRY(til_ps_broadcast(run->ps, &position, sizeof(position), 0, NULL, &request));
	TRY(til_ps_wait(request));
	if (position.example_count != run->example_count || position.batch != run->options->batch)
		return til_fail(-EINVAL,
		                "worker %" PRIu64 " has %" PRIu64 " examples in batches of %" PRIu64
		                ", but %s has %" PRIu64 " in batches of %" PRIu64 "; use the same data and --batch",
		                run->rank, run->example_count, run->options->batch,
		                position.step ? "the checkpoint" : "worker 0", position.example_count, position.batch);
	run->step = position.step;
	if (run->step && run->rank == 0)
		printf("resuming after step %" PRIu64 "\n", run->step);
	return 0;
}

int run_begin(struct run *run, const struct options *options, uint64_t example_count)
{
	struct til_ps_options job = {.size = sizeof(job), .settings = options->settings};
	uint64_t steps_per_epoch = (example_count + options->batch - 1) / options->batch;
	uint64_t all_steps = steps_per_epoch * options->epochs;

	*run = (struct run){
	        .options = options,
	        .example_count = example_count,
	        .steps_per_epoch = steps_per_epoch,
	        .step_count = all_steps < options->steps ? all_steps : options->steps,
	};
	TRY(til_ps_open(&job, &run->ps));
	run->rank = (uint64_t)til_ps_rank(run->ps);
	run->workers = (uint64_t)til_ps_worker_count(run->ps);
	TRY(resume(run));
	run->started_ns = run->shown_ns = til_clock_ns();
	return 0;
}

uint64_t run_batch_size(const struct run *run)
{
	uint64_t left = run->example_count - run->step % run->steps_per_epoch * run->options->batch;

	return left < run->options->batch ? left : run->options->batch;
}

double run_annealing(const struct run *run)
{
	uint64_t stair = run->step - run->step % RUN_ANNEALING_STEPS;

	return 1 - (double)stair / (double)(run->steps_per_epoch * run->options->epochs);
}

static double samples_per_second(const struct run *run)
{
	return (double)run->trained_examples * 1e9 / (double)(til_clock_ns() - run->started_ns + 1);
}

/* A terminal gets a line that redraws itself; a log gets one at each epoch's end, and every ten seconds. */
static void show_progress(struct run *run, bool epoch_ended)
{
	uint64_t now_ns = til_clock_ns(), waited_ms = (now_ns - run->shown_ns) / 1000000;

	if (!epoch_ended && waited_ms < 100)
		return;

	bool terminal = isatty(STDOUT_FILENO);

	if (!epoch_ended && !terminal && waited_ms < 10000)
		return;
	printf("%sepoch %" PRIu64 "/%" PRIu64 "  step %" PRIu64 "/%" PRIu64 "  loss %.4f  %.0f samples/s%s",
	       terminal ? "\r\033[K" : "", (run->step - 1) / run->steps_per_epoch + 1, run->options->epochs, run->step,
	       run->step_count, run->epoch_loss / (double)run->epoch_examples, samples_per_second(run),
	       terminal && !epoch_ended ? "" : "\n");
	fflush(stdout);
	run->shown_ns = now_ns;
}

int run_finish_step(struct run *run, double loss)
{
	uint64_t batch_size = run_batch_size(run);
	struct position position = {++run->step, run->example_count, run->options->batch};
	bool epoch_ended = run->step % run->steps_per_epoch == 0 || run->step == run->step_count;

	if (!isfinite(loss))
		return til_fail(-EDOM, "training diverged at step %" PRIu64 "; lower --learning-rate", run->step);
	run->trained_examples += batch_size;
	run->epoch_examples += (batch_size + run->workers - 1 - run->rank) / run->workers;
	run->epoch_loss += loss;
	if (run->rank == 0)
		show_progress(run, epoch_ended);
	if (epoch_ended) {
		run->epoch_examples = 0;
		run->epoch_loss = 0;
	}
	return til_ps_step(run->ps, &position, sizeof(position));
}

int run_finish_training(struct run *run)
{
	const struct til_histogram *latency = til_ps_latency(run->ps);
	bool saves = *til_settings_text(run->options->settings, "checkpoint-dir");

	snprintf(run->summary, sizeof(run->summary),
	         "samples/s %.0f\nrequest latency p50 %.1f us  p99 %.1f us  p99.9 %.1f us\n", samples_per_second(run),
	         (double)til_histogram_quantile(latency, 0.5) / 1e3,
	         (double)til_histogram_quantile(latency, 0.99) / 1e3,
	         (double)til_histogram_quantile(latency, 0.999) / 1e3);
	/* A job that resumed at its end has nothing new to save. */
	return saves && (run->trained_examples || !run->step) ? til_ps_checkpoint(run->ps) : 0;
}

int run_record_test(struct run *run, uint64_t correct, uint64_t tested)
{
	uint64_t counts[2] = {correct, tested};
	struct til_ps_request *request;

	TRY(til_ps_allreduce(run->ps, counts, counts, 2, TIL_PS_INT64, TIL_PS_REDUCE_SUM, NULL, &request));
	TRY(til_ps_wait(request));
	run->accuracy = (double)counts[0] / (double)counts[1];
	return 0;
}

int run_end(struct run *run, int status)
{
	char reason[TIL_ERROR_MAX];

	if (!run->ps)
		return status;
	if (status) {
		snprintf(reason, sizeof(reason), "%s", til_last_error());
		til_ps_fail(run->ps, reason);
		til_ps_close(run->ps);
		return til_fail(status, "%s", reason);
	}
	TRY(til_ps_close(run->ps));
	if (run->rank == 0)
		printf("%saccuracy %.4f\n", run->summary, run->accuracy);
	return 0;
}
