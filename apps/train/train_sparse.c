/*
 * Logistic regression on a sparse table, with a row for each feature's index. A worker pulls the rows that its
 * examples use and pushes their gradients; the servers make rows on first use and apply FTRL. No process ever holds
 * more than a batch of the data, and no worker holds the model.
 */
#include "examples.h"
#include "run.h"
#include "softmax.h"

#include <string.h>

enum {
	TEST_BATCH = 256
};

struct trainer {
	struct run run;
	struct example_files files;
	struct batch batch;
	struct til_ps_table *table;
	float scores[CLASSES_MAX];
};

/* FTRL's steps do not grow with the gradient, so examples with many or large values need a lower rate. */
static double learning_rate(const struct trainer *trainer)
{
	double given = trainer->run.options->learning_rate;

	return given > 0 ? given : 1.5 / fmax(trainer->files.typical_norm, 0.1);
}

static int open_table(struct trainer *trainer)
{
	const struct options *options = trainer->run.options;
	struct til_ps_table_options table = {
	        .size = sizeof(table),
	        .name = "weights",
	        .row_length = (uint32_t)trainer->batch.row_length,
	        .consistency = TIL_PS_SYNC,
	        .flags = options->deterministic ? TIL_PS_DETERMINISTIC : 0,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_FTRL, learning_rate(trainer)),
	};

	table.optimizer.l1 = options->l1;
	table.optimizer.l2 = options->l2;
	return til_ps_table_open(trainer->run.ps, &table, &trainer->table);
}

/* Read this worker's share of the next @count examples, and pull the rows of their features. */
static int fetch_batch(struct trainer *trainer, struct libsvm *reader, uint64_t count)
{
	struct batch *batch = &trainer->batch;

	TRY(batch_read(batch, &trainer->files, reader, count, trainer->run.rank, trainer->run.workers));
	return til_ps_pull_rows(trainer->table, batch->ids, batch->feature_count, batch->rows);
}

/* Two classes need only one weight per feature, as the first one's score can stay 0. */
static float *weighted_scores(struct trainer *trainer)
{
	return trainer->scores + trainer->files.class_count - trainer->batch.row_length;
}

static void score(struct trainer *trainer, const struct example *example)
{
	const struct batch *batch = &trainer->batch;

	memset(trainer->scores, 0, trainer->files.class_count * sizeof(float));
	for (size_t i = example->begin; i < example->end; i++)
		add_scaled(weighted_scores(trainer), batch->rows + i * batch->row_length, batch->values[i],
		           batch->row_length);
}

/* Replace each row of weights by its gradient. The library sums those of an id that several examples share. */
static double compute_gradients(struct trainer *trainer)
{
	struct batch *batch = &trainer->batch;
	const float *errors = weighted_scores(trainer);
	/* Lowering FTRL's rate would shrink its weights, so the gradients fade instead. */
	float fade = (float)run_annealing(&trainer->run);
	double loss = 0;

	for (size_t e = 0; e < batch->example_count; e++) {
		const struct example *example = &batch->examples[e];

		score(trainer, example);
		loss += softmax_loss(trainer->scores, trainer->files.class_count, example->class);
		for (size_t i = example->begin; i < example->end; i++)
			for (size_t j = 0; j < batch->row_length; j++)
				batch->rows[i * batch->row_length + j] = fade * batch->values[i] * errors[j];
	}
	return loss;
}

static int train(struct trainer *trainer)
{
	struct run *run = &trainer->run;
	struct libsvm *reader = &trainer->files.train;
	struct batch *batch = &trainer->batch;

	TRY(examples_skip(reader, run->step % run->steps_per_epoch * run->options->batch));
	while (run->step < run->step_count) {
		if (run->step % run->steps_per_epoch == 0)
			TRY(libsvm_rewind(reader));
		TRY(fetch_batch(trainer, reader, run_batch_size(run)));

		double loss = compute_gradients(trainer);

		TRY(til_ps_push_rows(trainer->table, batch->ids, batch->feature_count, batch->rows));
		TRY(run_finish_step(run, loss));
	}
	return run_finish_training(run);
}

static int test(struct trainer *trainer)
{
	const struct batch *batch = &trainer->batch;
	uint64_t correct = 0, tested = 0;

	for (uint64_t left = trainer->files.test_count, count; left; left -= count) {
		count = left < TEST_BATCH ? left : TEST_BATCH;
		TRY(fetch_batch(trainer, &trainer->files.test, count));
		for (size_t e = 0; e < batch->example_count; e++, tested++) {
			score(trainer, &batch->examples[e]);
			correct += best_score(trainer->scores, trainer->files.class_count) == batch->examples[e].class;
		}
	}
	return run_record_test(&trainer->run, correct, tested);
}

static int work(struct trainer *trainer, const struct options *options)
{
	struct example_files *files = &trainer->files;

	TRY(example_files_open(files, options->libsvm, options->test));
	trainer->batch.row_length = files->class_count == 2 ? 1 : files->class_count;
	TRY(run_begin(&trainer->run, options, files->train_count));
	TRY(open_table(trainer));
	TRY(train(trainer));
	return test(trainer);
}

int train_sparse(const struct options *options)
{
	struct trainer trainer = {0};
	int status = run_end(&trainer.run, work(&trainer, options));

	batch_free(&trainer.batch);
	example_files_close(&trainer.files);
	return status;
}
