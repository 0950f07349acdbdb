/*
 * Data-parallel training on a dense table. At each step every worker pushes the gradient of its share of a batch.
 * The servers sum the pushes, take one SGD step and answer with the new weights.
 */
#include "idx.h"
#include "network.h"
#include "run.h"

#include <errno.h>
#include <stdlib.h>

struct trainer {
	struct run run;
	struct idx_data data;
	struct network network;
	struct til_ps_table *table;
	uint32_t *order; /* Of the examples, in this epoch. */
};

static int open_table(struct trainer *trainer)
{
	const struct options *options = trainer->run.options;
	struct til_ps_table_options table = {
	        .size = sizeof(table),
	        .name = "weights",
	        .length = trainer->network.weight_count,
	        .consistency = TIL_PS_SYNC,
	        .flags = options->deterministic ? TIL_PS_DETERMINISTIC : 0,
	        .initializer = TIL_PS_NORMAL,
	        .initial_scale = 0.05,
	        .seed = options->seed,
	        .optimizer = til_ps_optimizer_defaults(TIL_PS_SGD, options->learning_rate),
	};

	table.optimizer.momentum = 0.9;
	return til_ps_table_open(trainer->run.ps, &table, &trainer->table);
}

/* The order depends only on @seed, so every worker has the same one, before and after a restart. */
static void shuffle(uint32_t *order, uint32_t count, uint64_t seed)
{
	for (uint32_t i = 0; i < count; i++) {
		seed = seed * 6364136223846793005u + 1442695040888963407u;

		uint32_t place = (uint32_t)((seed >> 32) * (i + 1) >> 32);

		order[i] = order[place];
		order[place] = i;
	}
}

/* Each example counts as 1 / batch, so the workers' pushes add up to the batch's mean gradient. */
static double compute_gradient(struct trainer *trainer)
{
	const struct run *run = &trainer->run;
	const uint32_t *batch = trainer->order + run->step % run->steps_per_epoch * run->options->batch;
	uint64_t batch_size = run_batch_size(run);
	double loss = 0;

	network_clear_gradient(&trainer->network);
	for (uint64_t i = run->rank; i < batch_size; i += run->workers) {
		uint32_t label = idx_example(&trainer->data.train, batch[i], trainer->network.input);

		loss += network_add_gradient(&trainer->network, label, 1 / (float)batch_size);
	}
	return loss;
}

static int train(struct trainer *trainer)
{
	struct run *run = &trainer->run;
	struct network *network = &trainer->network;

	TRY(til_ps_pull(trainer->table, network->weights));
	for (uint64_t first_step = run->step; run->step < run->step_count;) {
		if (run->step == first_step || run->step % run->steps_per_epoch == 0)
			shuffle(trainer->order, trainer->data.train.count,
			        run->options->seed << 32 | run->step / run->steps_per_epoch);
		if (run->step == first_step || run->step % RUN_ANNEALING_STEPS == 0)
			TRY(til_ps_set_learning_rate(trainer->table, run->options->learning_rate * run_annealing(run)));

		double loss = compute_gradient(trainer);

		TRY(til_ps_push_pull(trainer->table, network->gradient, network->weights));
		TRY(run_finish_step(run, loss));
	}
	return run_finish_training(run);
}

static int test(struct trainer *trainer)
{
	const struct idx_set *examples = &trainer->data.test;
	uint64_t correct = 0, tested = 0;

	for (uint64_t i = trainer->run.rank; i < examples->count; i += trainer->run.workers, tested++) {
		uint32_t label = idx_example(examples, i, trainer->network.input);

		correct += network_predict(&trainer->network) == label;
	}
	return run_record_test(&trainer->run, correct, tested);
}

static int work(struct trainer *trainer, const struct options *options)
{
	struct idx_data *data = &trainer->data;

	TRY(idx_load(options->idx, data));
	TRY(network_init(&trainer->network, data->train.feature_count, options->hidden, data->class_count));
	trainer->order = calloc(data->train.count, sizeof(*trainer->order));
	if (!trainer->order)
		return til_fail(-ENOMEM, "out of memory");
	TRY(run_begin(&trainer->run, options, data->train.count));
	TRY(open_table(trainer));
	TRY(train(trainer));
	return test(trainer);
}

int train_dense(const struct options *options)
{
	struct trainer trainer = {0};
	int status = run_end(&trainer.run, work(&trainer, options));

	free(trainer.order);
	network_free(&trainer.network);
	idx_free(&trainer.data);
	return status;
}
