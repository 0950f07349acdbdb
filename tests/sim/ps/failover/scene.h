/* A small job for a directed test, with no lanes. */
#ifndef TESTS_SIM_PS_SCENE_H
#define TESTS_SIM_PS_SCENE_H

#include "faults.h"
#include "store/replica.h"

struct scene {
	struct trial *trial;
	struct sim_job *job;
	struct til_ps_table *tables[2];
	uint32_t shard;
	struct sim_process *primary, *backup;
};

/* Two workers and an async table. Its first element is on the scene's shard. */
static inline struct scene set_scene(uint32_t servers, uint64_t length, const char *const *settings)
{
	struct trial *trial = trial_create(&(struct trial_options){{2, servers, .settings = settings}});
	struct til_ps_table_options options = {.length = length, .type = TIL_PS_INT64, .consistency = TIL_PS_ASYNC};
	struct scene scene = {trial, trial->job};

	sim_job_open_table(scene.job, &options, scene.tables);
	while (!ps_dense_item_count(primary_store(scene.job, scene.shard, 0)))
		scene.shard++;
	scene.primary = scene.job->servers[current_map(scene.job)->shards[scene.shard].primary.host];
	scene.backup = scene.job->servers[current_map(scene.job)->shards[scene.shard].backup.host];
	return scene;
}

static inline void end_scene(const struct scene *scene)
{
	await_calm(scene->trial);
	trial_end(scene->trial);
	trial_destroy(scene->trial);
}

#endif
