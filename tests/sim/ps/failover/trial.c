/* Running a trial's lanes inside their processes, and bringing the job to its end. */
#include "trial.h"

#include <stdarg.h>
#include <stdlib.h>

/* Longer than any fault lasts, and shorter than the time that a trial may take. */
#define REQUEST_TIMEOUT_NS (200 * SIM_S)
#define TRIAL_LIMIT_NS (2000 * SIM_S)
#define FIND_AGAIN_NS (100 * SIM_US)

#define FOR_EACH_LANE(lane, trial)                                                                                     \
	for (struct lane *lane = *(trial)->lanes; (lane) < *(trial)->lanes + exercise_count * (MOST_WORKERS + 1);      \
	     (lane)++)                                                                                                 \
		if ((lane)->process)

void trial_note(struct trial *trial, const char *format, ...)
{
	size_t used = strlen(trial->story);
	va_list arguments;
	char text[256];

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	snprintf(trial->story + used, sizeof(trial->story) - used, "at %.6f s, frame %lu: %s\n",
	         ps_seconds(sim_now(trial->job->sim)), (unsigned long)trial->frames, text);
}

static void note_error(const struct lane *lane)
{
	if (!*lane->trial->error)
		snprintf(lane->trial->error, sizeof(lane->trial->error), "%s, process %u, step %u: %s",
		         lane->exercise->name, lane->rank, lane->finished, til_last_error());
}

/* Returns whether the lane has its table. A reader looks for it until a worker has made it. */
static bool open_table(struct lane *lane, uint64_t now_ns)
{
	struct ps_control_request *request = &lane->flights->control;
	struct ps_member *member = lane->process->ps->member;
	struct ps_served_table found;

	if (!lane->is_opening && lane->is_reader)
		ps_member_begin_find_table(member, request, lane->spec.name);
	else if (!lane->is_opening)
		ps_member_begin_open_table(member, request, &lane->spec);

	int status = ps_member_poll(member, request);

	lane->is_opening = status == -EINPROGRESS;
	if (!status && lane->is_reader)
		status = ps_member_found_table(request, &found);
	if (status >= 0)
		status = ps_worker_table(lane->process->worker, (uint32_t)request->number, &lane->spec, false,
		                         &lane->table);
	if (lane->is_reader && (status == -ENOENT || status == -EAGAIN))
		lane->resume_ns = now_ns + FIND_AGAIN_NS;
	else if (status && !lane->is_opening)
		note_error(lane);
	return lane->table;
}

static struct flight *flight_of(struct lane *lane, uint32_t step)
{
	return &lane->flights[step % til_max(lane->exercise->depth, 1)];
}

/* Returns whether the lane's oldest request had ended. */
static bool finish_step(struct lane *lane)
{
	struct flight *flight = flight_of(lane, lane->finished);

	if (flight->request && !ps_request_has_ended(flight->request))
		return false;

	int status = flight->request ? ps_request_collect(flight->request)
	                             : ps_member_poll(lane->process->ps->member, &flight->control);

	if (status == -EINPROGRESS)
		return false;
	if (status < 0 && status != lane->exercise->refusal) {
		note_error(lane);
		return false;
	}
	if (status >= 0 && lane->exercise->check)
		lane->exercise->check(flight);
	lane->refusals += status < 0;
	lane->digest = digest_bytes(lane->digest + (uint64_t)status, flight->result, status ? 0 : flight->result_bytes);
	lane->finished++;
	return true;
}

static void start_step(struct lane *lane, uint64_t now_ns)
{
	struct flight *flight = flight_of(lane, lane->started);
	struct sim *sim = lane->trial->job->sim;
	uint64_t pace_ns = lane->trial->options.pace_ns;

	flight->step = lane->started++;
	flight->request = NULL;
	flight->result_bytes = 0;
	for (uint32_t rank = 0; rank <= MOST_WORKERS; rank++)
		flight->finished_before[rank] = lane->workers[rank].finished;
	lane->exercise->start(flight);
	if (pace_ns && !(sim_random(sim) % 3))
		lane->resume_ns = now_ns + (pace_ns >> sim_random(sim) % 12);
}

static uint64_t run_lane(struct lane *lane, uint64_t now_ns)
{
	if (!lane->table && lane->exercise->table.row_length && (now_ns < lane->resume_ns || !open_table(lane, now_ns)))
		return lane->is_opening ? TIL_NEVER : lane->resume_ns;
	while (lane->finished < lane->started && finish_step(lane))
		;
	if (lane->started > lane->finished && flight_of(lane, lane->started - 1)->blocks)
		return TIL_NEVER;
	if (lane->started == lane->steps || lane->started - lane->finished == til_max(lane->exercise->depth, 1))
		return TIL_NEVER;
	if (now_ns < lane->resume_ns)
		return lane->resume_ns;
	start_step(lane, now_ns);
	return now_ns;
}

static uint64_t run_program(void *context, uint64_t now_ns)
{
	struct lane *first = context;
	struct trial *trial = first->trial;
	uint64_t next_ns = TIL_NEVER;
	bool has_finished = true;

	if (!*trial->error && *first->process->failure)
		snprintf(trial->error, sizeof(trial->error), "%s", first->process->failure);
	for (uint32_t index = 0; index < exercise_count && !*trial->error; index++) {
		struct lane *lane = &trial->lanes[index][first->rank];

		if (!lane->process || lane->finished == lane->steps)
			continue;
		next_ns = til_min(next_ns, run_lane(lane, now_ns));
		has_finished &= lane->finished == lane->steps;
	}
	if (has_finished && !*trial->error && trial->options.has_leaver &&
	    first->rank == trial->options.job.workers - 1)
		sim_process_leave(first->process);
	return next_ns;
}

static void make_spec(struct lane *lane)
{
	struct til_ps_table_options options = lane->exercise->table;
	struct til_ps_optimizer optimizer = options.optimizer;

	options.size = sizeof(options);
	options.name = lane->exercise->name;
	options.length *= lane->items * options.row_length;
	options.memory_limit *= lane->trial->shards;
	options.optimizer = til_ps_optimizer_defaults(optimizer.rule, optimizer.learning_rate);
	cr_assert_eq(ps_spec_from_options(&options, &lane->spec), 0, "%s: %s", options.name, til_last_error());
}

static void add_lane(struct trial *trial, uint32_t index, uint32_t rank, struct sim_process *process)
{
	const struct exercise *exercise = &exercises[index];
	struct lane *lane = &trial->lanes[index][rank];
	bool leaves = trial->options.has_leaver && rank == trial->options.job.workers - 1;

	*lane = (struct lane){trial, exercise, trial->lanes[index], process, rank, exercise->items * trial->shards};
	lane->is_reader = process->ps->options.roles == TIL_PS_READER;
	lane->steps = trial->options.steps * (uint32_t)til_max(exercise->depth / 2, 1) / (leaves ? 2 : 1);
	if (exercise->table.row_length)
		make_spec(lane);

	size_t words = (lane->items + 1) * til_max(exercise->table.row_length, MOST_WORKERS);

	for (uint32_t slot = 0; slot < til_max(exercise->depth, 1); slot++)
		lane->flights[slot] = (struct flight){lane, .ids = calloc(lane->items + 1, 8),
		                                      .values = calloc(words, 8), .room = calloc(words, 8)};
	process->program = run_program;
	process->program_context = lane;
}

void trial_add_guest(struct trial *trial, struct sim_process *guest)
{
	for (uint32_t set = trial->options.exercises & exercises_with(GUESTS_TOO); set; set &= set - 1)
		add_lane(trial, (uint32_t)__builtin_ctz(set), MOST_WORKERS, guest);
}

static void count_frame(struct trial *trial)
{
	trial->frames++;
	if (trial->on_frame)
		trial->on_frame(trial);
}

/* A death at a frame comes before that frame leaves. */
static bool on_data_frame(void *trial, struct sim_frame *frame)
{
	(void)frame;
	count_frame(trial);
	return true;
}

static void on_control_message(void *trial, struct sim_process *from, struct sim_process *to,
                               const struct ps_message *message)
{
	(void)from, (void)to;
	if (message->type != PS_HEARTBEAT)
		count_frame(trial);
}

struct trial *trial_create(const struct trial_options *options)
{
	struct trial *trial = calloc(1, sizeof(*trial));
	struct sim_job_options *job = &trial->options.job;

	if (!getenv("SIM_SEED"))
		til_log_set_level(TIL_LOG_ERROR);
	trial->options = *options;
	job->replicas = job->replicas ? job->replicas : 2;
	job->timeout_ns = REQUEST_TIMEOUT_NS;
	trial->job = sim_job_create(job);
	trial->operator_node = sim_add_node(trial->job->sim, NULL);
	trial->shards = current_map(trial->job)->count;
	for (uint32_t index = 0; index < exercise_count; index++) {
		if (!(options->exercises >> index & 1))
			continue;
		for (uint32_t rank = 0; rank < (exercises[index].flags & ONE_WORKER ? 1 : job->workers); rank++)
			add_lane(trial, index, rank, trial->job->workers[rank]);
	}
	if (job->readers)
		trial_add_guest(trial, trial->job->readers[0]);
	sim_set_filter(trial->job->sim, on_data_frame, trial);
	trial->job->tap = on_control_message;
	trial->job->tap_context = trial;
	return trial;
}

void trial_destroy(struct trial *trial)
{
	FOR_EACH_LANE(lane, trial)
	for (struct flight *flight = lane->flights; flight < lane->flights + MOST_DEPTH; flight++)
		if (flight->control.is_listed)
			ps_member_cancel(lane->process->ps->member, &flight->control);
	sim_job_destroy(trial->job);
	FOR_EACH_LANE(lane, trial)
	{
		for (struct flight *flight = lane->flights; flight < lane->flights + MOST_DEPTH; flight++) {
			ps_bytes_free(&flight->control.body);
			free(flight->ids);
			free(flight->values);
			free(flight->room);
			free(flight->tensor.data);
		}
		free(lane->model);
	}
	free(trial);
}

/* A new scheduler that no node has come back to yet takes a newcomer for a member of a new job, and may refuse it. */
static bool is_excused(const struct sim_process *process)
{
	return process->state == SIM_KILLED ||
	       (process->state == SIM_EXITED && strstr(process->failure, "is out of range"));
}

static const struct lane *unfinished_lane(struct trial *trial)
{
	FOR_EACH_LANE(lane, trial)
	if (lane->finished < lane->steps && !is_excused(lane->process))
		return lane;
	return NULL;
}

static bool is_over(void *context)
{
	struct trial *trial = context;

	const struct lane *lane = unfinished_lane(trial);

	/* It has failed to join, and so never runs its program. */
	if (lane && lane->process->state == SIM_EXITED && !*trial->error)
		snprintf(trial->error, sizeof(trial->error), "%s", lane->process->failure);
	return *trial->error || !lane;
}

bool trial_run(struct trial *trial)
{
	trial_assert(trial, sim_run_until(trial->job->sim, is_over, trial, TRIAL_LIMIT_NS),
	             "%s hangs in process %u, at step %u", unfinished_lane(trial)->exercise->name,
	             unfinished_lane(trial)->rank, unfinished_lane(trial)->finished);
	return !*trial->error;
}

void trial_verify(struct trial *trial)
{
	trial_assert(trial, !*trial->error, "%s", trial->error);
	FOR_EACH_LANE(lane, trial)
	if (!lane->rank && lane->exercise->verify)
		lane->exercise->verify(lane);
	await_backups(trial);
	FOR_EACH_LANE(lane, trial)
	if (!lane->rank && lane->table)
		expect_copies_to_agree(trial, lane);
}

static bool all_have_ended(void *job)
{
	const struct sim_process *process;

	SLIST_FOREACH (process, &((struct sim_job *)job)->processes, link)
		if (!sim_process_has_ended(process))
			return false;
	return true;
}

void trial_end(struct trial *trial)
{
	struct sim_job *job = trial->job;
	struct sim_process *process;

	SLIST_FOREACH (process, &job->processes, link)
		if (process->worker && process->state == SIM_RUNNING)
			sim_process_leave(process);
	trial_assert(trial, sim_run_until(job->sim, all_have_ended, job, TRIAL_LIMIT_NS), "the job does not end");
	for (uint32_t rank = 0; rank < job->options.workers; rank++)
		trial_assert(trial, !*job->workers[rank]->failure, "worker %u: %s", rank, job->workers[rank]->failure);
	trial_assert(trial, !*job->scheduler->failure, "the scheduler: %s", job->scheduler->failure);
}

static struct outcome outcome_of(struct trial *trial)
{
	struct outcome outcome = {0};

	FOR_EACH_LANE(lane, trial)
	{
		size_t index = (size_t)(lane->exercise - exercises);

		if (!(lane->exercise->flags & REPEATABLE))
			continue;
		outcome.results[index] = ps_hash_id(outcome.results[index] + lane->digest);
		if (!lane->rank && lane->exercise->table.row_length)
			outcome.tables[index] = digest_of_table(trial, ps_table_id(lane->table));
	}
	return outcome;
}

struct outcome undisturbed_outcome(const struct trial_options *options)
{
	const struct sim_job_options *job = &options->job;
	struct trial *trial = trial_create(&(struct trial_options){
	        {job->workers, job->servers, .lcores = 2 * (uint32_t)til_max(job->lcores, 1), .replicas = 1},
	        options->exercises & exercises_with(REPEATABLE),
	        options->steps,
	        .has_leaver = options->has_leaver,
	});

	trial_assert(trial, trial_run(trial), "without replicas: %s", trial->error);

	struct outcome outcome = outcome_of(trial);

	trial_destroy(trial);
	return outcome;
}

void trial_expect_outcome(struct trial *trial, const struct outcome *expected)
{
	struct outcome outcome = outcome_of(trial);

	for (uint32_t index = 0; index < exercise_count; index++) {
		trial_assert(trial, outcome.results[index] == expected->results[index],
		             "%s: the results differ from an undisturbed job's", exercises[index].name);
		trial_assert(trial, outcome.tables[index] == expected->tables[index],
		             "%s: the table differs from an undisturbed job's", exercises[index].name);
	}
}
