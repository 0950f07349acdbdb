/* Seeded jobs of random shape, on a rough network, with several faults that may come while the last is being mended. */
#include "faults.h"

#include "cluster/scheduler/state.h"

enum fault {
	SERVER_DIES = 1 << 0,
	PROCESS_PAUSES = 1 << 1,
	PATH_IS_CUT = 1 << 2,
	SERVER_JOINS = 1 << 3,
	SERVER_DRAINS = 1 << 4,
	SCHEDULER_RESTARTS = 1 << 5,
	WORKER_GOES = 1 << 6,
	WORKER_JOINS = 1 << 7,
	FAULT_KINDS = 8
};

enum {
	MOST_SERVERS = 4 + SIM_SPARE_SERVERS,
	MOST_FAULTS = 5
};

struct campaign {
	struct trial *trial;
	uint64_t random;
	unsigned kinds;
	uint32_t faults_left;
	uint64_t next_frame;
	uint32_t awaited_epoch; /* Unless 0, @next_frame counts from when the map is past this. */
	uint32_t new_rank;
	bool has_newcomer;

	struct sim_process *harmed[2 * MOST_FAULTS]; /* Servers that the scheduler may rightly have given up. */
	uint32_t harm_count;
	bool has_lost_both_copies;
};

static uint64_t below(struct campaign *campaign, uint64_t limit)
{
	return ps_hash_id(campaign->random += UINT64_C(0x9e3779b97f4a7c15)) % limit;
}

/* Every order of magnitude down to a thousandth is as likely. */
static uint64_t up_to(struct campaign *campaign, uint64_t most)
{
	return 1 + below(campaign, (most >> below(campaign, 10)) + 1);
}

static bool is_harmed(const struct campaign *campaign, const struct sim_process *server)
{
	for (uint32_t index = 0; index < campaign->harm_count; index++)
		if (campaign->harmed[index] == server)
			return true;
	return false;
}

/* A process that has taken a harmed one's rank holds nothing yet. */
static bool is_sound(const struct campaign *campaign, uint32_t rank, const struct sim_process *victim)
{
	const struct sim_process *server = campaign->trial->job->servers[rank];

	return server != victim && server->state == SIM_RUNNING && !is_harmed(campaign, server);
}

static bool survives(const struct campaign *campaign, const struct ps_partition_map *map,
                     const struct sim_process *victim)
{
	for (const struct ps_partition *shard = map->shards; shard < map->shards + map->count; shard++)
		if (!is_sound(campaign, shard->primary.host, victim) &&
		    (shard->backup_state != PS_BACKUP_CURRENT || !is_sound(campaign, shard->backup.host, victim)))
			return false;
	return true;
}

/* Mostly one whose loss the job can survive. NULL if there is none. */
static struct sim_process *harm_a_server(struct campaign *campaign, uint32_t *rank)
{
	const struct sim_job *job = campaign->trial->job;
	const struct ps_partition_map *map = current_map(job);
	bool is_reckless = !below(campaign, 12);

	for (uint32_t tries = 0; tries < 2 * MOST_SERVERS; tries++) {
		struct sim_process *server = job->servers[ *rank = (uint32_t)below(campaign, campaign->new_rank)];

		if (server && !sim_process_has_ended(server) &&
		    (is_reckless || (map ? survives(campaign, map, server) : !campaign->harm_count)))
			return campaign->harmed[campaign->harm_count++] = server;
	}
	return NULL;
}

static struct sim_process *some_client(struct campaign *campaign)
{
	const struct sim_job *job = campaign->trial->job;
	uint64_t rank = below(campaign, job->options.workers + job->options.readers);

	return rank < job->options.workers ? job->workers[rank] : job->readers[0];
}

/* Each fault returns false if it does not suit the job's present state. */

static bool kill_server(struct campaign *campaign)
{
	uint32_t rank;
	struct sim_process *server = harm_a_server(campaign, &rank);

	if (!server)
		return false;
	kill_process(campaign->trial, server, !below(campaign, 3));
	if (below(campaign, 2))
		start_server(campaign->trial, rank, up_to(campaign, 2 * SIM_S));
	return true;
}

/* Half of the pauses are longer than `failover-timeout`, and none is as long as `peer-timeout`. */
static bool pause_someone(struct campaign *campaign)
{
	uint64_t choice = below(campaign, 5), duration_ns = up_to(campaign, 2 * FAILOVER_TIMEOUT_NS);
	struct sim_process *victim = choice == 0   ? campaign->trial->job->scheduler
	                             : choice == 1 ? some_client(campaign)
	                                           : harm_a_server(campaign, &(uint32_t){0});

	if (victim)
		pause_process(campaign->trial, victim, duration_ns + below(campaign, 2) * FAILOVER_TIMEOUT_NS);
	return victim;
}

/* A long cut between a worker and a server that all the others reach rightly fails the job. */
static bool cut_something(struct campaign *campaign)
{
	struct sim_job *job = campaign->trial->job;
	uint64_t choice = below(campaign, 5), long_ns = up_to(campaign, 40 * SIM_S);
	struct sim_process *one = choice ? harm_a_server(campaign, &(uint32_t){0}) : some_client(campaign),
	                   *other = NULL;
	bool outward = below(campaign, 2);

	if (choice == 0 || choice == 1)
		other = job->scheduler;
	else if (choice == 2)
		other = some_client(campaign);
	else if (choice == 3 && !(other = job->servers[below(campaign, campaign->new_rank)]))
		return false;
	if (!one || one == other)
		return false;
	if (choice == 3)
		campaign->harmed[campaign->harm_count++] = other;
	cut_path(campaign->trial, outward ? one : other, outward ? other : one,
	         choice == 0 || choice == 2 ? up_to(campaign, SIM_S) : long_ns);
	return true;
}

static bool add_server(struct campaign *campaign)
{
	if (campaign->new_rank == campaign->trial->job->options.servers + SIM_SPARE_SERVERS)
		return false;
	start_server(campaign->trial, campaign->new_rank++, 0);
	return true;
}

static bool drain_some_server(struct campaign *campaign)
{
	if (!current_map(campaign->trial->job))
		return false;
	drain_server(campaign->trial, (uint32_t)below(campaign, campaign->new_rank));
	return true;
}

static bool kill_scheduler(struct campaign *campaign)
{
	if (sim_process_has_ended(campaign->trial->job->scheduler))
		return false;
	kill_process(campaign->trial, campaign->trial->job->scheduler, !below(campaign, 6));
	restart_scheduler(campaign->trial, up_to(campaign, 3 * SIM_S));
	return true;
}

static bool add_worker_as(struct campaign *campaign, uint32_t rank)
{
	if (!campaign->trial->options.job.spare_ranks || campaign->has_newcomer)
		return false;
	start_newcomer(campaign->trial, rank, up_to(campaign, 30 * SIM_MS));
	return campaign->has_newcomer = true;
}

static bool add_worker(struct campaign *campaign)
{
	return add_worker_as(campaign, campaign->trial->options.job.workers);
}

static bool kill_worker(struct campaign *campaign)
{
	struct sim_job *job = campaign->trial->job;
	struct sim_process *victim = job->workers[job->options.workers - 1];

	if (!campaign->trial->options.job.elastic || victim->state != SIM_RUNNING || victim->ps->info->replacement)
		return false;
	kill_process(campaign->trial, victim, false);
	add_worker_as(campaign, job->options.workers - 1);
	return true;
}

/* Half of the faults come soon after the map has changed, and so in the middle of a recovery. */
static void plan_next_fault(struct campaign *campaign, bool is_first)
{
	const struct ps_partition_map *map = current_map(campaign->trial->job);

	campaign->awaited_epoch = !is_first && map && below(campaign, 2) ? map->epoch : 0;
	campaign->next_frame = below(campaign, campaign->awaited_epoch ? 400 : 1500) +
	                       (campaign->awaited_epoch ? 0 : campaign->trial->frames);
}

static void disturb(struct trial *trial)
{
	static bool (*const faults[FAULT_KINDS])(struct campaign *) = {kill_server, pause_someone,     cut_something,
	                                                               add_server,  drain_some_server, kill_scheduler,
	                                                               kill_worker, add_worker};
	struct campaign *campaign = trial->context;
	const struct ps_scheduler *scheduler = trial->job->scheduler->scheduler;
	const struct ps_partition_map *map = current_map(trial->job);

	if (scheduler && scheduler->phase == PS_JOB_FAILED) {
		campaign->faults_left = 0;
		campaign->has_lost_both_copies |= scheduler->map && !survives(campaign, scheduler->map, NULL);
	}
	if (campaign->awaited_epoch && map && map->epoch > campaign->awaited_epoch) {
		campaign->awaited_epoch = 0;
		campaign->next_frame += trial->frames;
	}
	if (!campaign->faults_left || campaign->awaited_epoch || trial->frames < campaign->next_frame)
		return;

	uint64_t kind = below(campaign, FAULT_KINDS);

	if (!(campaign->kinds >> kind & 1))
		return;
	if (campaign->harm_count + 2 <= COUNT_OF(campaign->harmed) && faults[kind](campaign))
		campaign->faults_left--;
	plan_next_fault(campaign, false);
}

static struct trial_options choose_job(struct campaign *campaign, uint64_t seed)
{
	struct trial_options options = {.job = {.sim.seed = seed}, .steps = 12};
	struct sim_job_options *job = &options.job;
	uint32_t suitable = ~exercises_with(NEEDS_DISK);

	job->workers = 2 + (uint32_t)below(campaign, 2);
	job->servers = campaign->new_rank = 2 + (uint32_t)below(campaign, 3);
	job->readers = (uint32_t)below(campaign, 2);
	job->lcores = job->servers == 2 && !below(campaign, 3) ? 2 : 1;
	job->credits = below(campaign, 2) ? 4 : 0;
	job->jitter_ns = up_to(campaign, 2 * SIM_MS);
	job->sim.port.mtu = below(campaign, 5) ? 4200 : 1500;
	job->sim.faults = below(campaign, 3) ? ROUGH_NETWORK : (struct sim_faults){0};
	options.pace_ns = up_to(campaign, 2 * SIM_S);
	if (campaign->kinds & WORKER_GOES && below(campaign, 3)) {
		job->elastic = below(campaign, 2);
		options.has_leaver = !job->elastic;
		suitable = exercises_with(job->elastic ? OUTLIVES_DEATH : OUTLIVES_LEAVER);
	}
	for (uint64_t wanted = 1 + below(campaign, 3); (uint64_t)__builtin_popcount(options.exercises) < wanted;)
		options.exercises |= suitable & UINT32_C(1) << below(campaign, exercise_count);
	/* A barrier would wait for it. */
	job->spare_ranks = !job->readers && !(options.exercises & exercises_named("barriers"));
	return options;
}

/* A job that saves has one at most. With two, every worker's pull may wait for a push that a checkpoint holds. */
static uint32_t stale_exercises(void)
{
	uint32_t set = 0;

	for (uint32_t index = 0; index < exercise_count; index++)
		set |= (uint32_t)(exercises[index].table.consistency == TIL_PS_STALE) << index;
	return set;
}

/* Returns whether the job survived. It may fail only if it has lost both copies of a shard, and must then say so. */
static bool run_job(uint64_t seed, unsigned kinds, const char *checkpoint_dir)
{
	struct campaign campaign = {.random = ps_hash_id(seed << FAULT_KINDS | kinds), .kinds = kinds};
	struct trial_options options = choose_job(&campaign, seed);
	const char *settings[] = {"checkpoint-dir", checkpoint_dir, "checkpoint-incremental", seed % 2 ? "on" : "off",
	                          NULL};

	if (checkpoint_dir) {
		options.job.settings = settings;
		uint32_t stale = options.exercises & stale_exercises();

		options.exercises &= ~(stale & (stale - 1));
		options.exercises |= exercises_named("checkpoints") | exercises_named("counts, dense, sync");
	}

	struct outcome expected = undisturbed_outcome(&options);
	struct trial *trial = campaign.trial = trial_create(&options);
	const char *failure = trial->job->workers[0]->failure;

	trial_note(trial, "%u workers, %u servers of %u lcores, exercises %#x", options.job.workers,
	           options.job.servers, options.job.lcores, options.exercises);
	trial->on_frame = disturb;
	trial->context = &campaign;
	campaign.faults_left = 1 + (uint32_t)below(&campaign, MOST_FAULTS);
	plan_next_fault(&campaign, true);
	trial_run(trial);
	campaign.faults_left = 0;
	await_calm(trial);
	trial_run(trial);
	sim_run_for(trial->job->sim, 80 * SIM_S);

	bool has_survived = !*failure;

	if (has_survived) {
		trial_verify(trial);
		trial_expect_outcome(trial, &expected);
		trial_end(trial);
	} else {
		trial_assert(trial, campaign.has_lost_both_copies && strstr(failure, "checkpoint"), "%s", failure);
		trial_assert(trial, campaign.harm_count > 1, "one fault was enough: %s", failure);
	}
	if (has_survived && checkpoint_dir)
		expect_checkpoint_of_whole_rounds(trial);
	trial_destroy(trial);
	return has_survived;
}

static void run_campaign(unsigned kinds, bool saves, uint64_t quick_runs)
{
	unsigned runs = 0, survivors = 0;

	SIM_FOR_EACH_SEED(seed, quick_runs)
	{
		struct folder folder = saves ? make_folder() : (struct folder){""};

		survivors += run_job(seed, kinds, saves ? folder.path : NULL);
		if (saves)
			remove_folder(&folder);
		runs++;
	}
	cr_expect(runs < 10 || 3 * survivors >= 2 * runs, "only %u of %u jobs survived, which proves little", survivors,
	          runs);
}

Test(campaigns, servers_die_and_are_started_again)
{
	run_campaign(SERVER_DIES, false, 20);
}

Test(campaigns, pauses_and_one_way_cuts)
{
	run_campaign(PROCESS_PAUSES | PATH_IS_CUT, false, 20);
}

Test(campaigns, servers_join_and_are_drained_and_some_die_meanwhile)
{
	run_campaign(SERVER_JOINS | SERVER_DRAINS | SERVER_DIES, false, 20);
}

Test(campaigns, workers_leave_die_or_join_around_a_failover)
{
	run_campaign(SERVER_DIES | SERVER_JOINS | WORKER_GOES | WORKER_JOINS, false, 20);
}

Test(campaigns, the_scheduler_is_restarted_around_a_failover)
{
	run_campaign(SERVER_DIES | SCHEDULER_RESTARTS, false, 20);
}

Test(campaigns, checkpoints_succeed_around_a_failover_and_hold_whole_rounds)
{
	run_campaign(SERVER_DIES | SERVER_JOINS | SERVER_DRAINS | SCHEDULER_RESTARTS, true, 6);
}

Test(campaigns, everything_at_once)
{
	run_campaign((1 << FAULT_KINDS) - 1, false, 30);
}
