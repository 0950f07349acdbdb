/*
 * Takes a checkpoint through its phases. The cut is the moment at which every shard's state is frozen.
 *
 *   PREPARING   make its folder
 *   WAITING to ADVANCING: bring the workers to a pause; see checkpoint_pause.c
 *   CUTTING     each host freezes its shards; then the workers are released
 *   WRITING     each host writes, and returns receipts
 *   COMMITTING  the manifest makes it whole; or DISCARDING, if it was given up
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/metrics.h>

static void start_disk_phase(struct ps_scheduler *scheduler, enum ps_checkpoint_phase phase, enum ps_disk_task task)
{
	assert(!scheduler->disk_wanted);
	scheduler->checkpointer.phase = phase;
	scheduler->disk.task = task;
	scheduler->disk_wanted = true;
}

void ps_checkpointer_free(struct ps_scheduler *scheduler)
{
	struct ps_disk_job *job = &scheduler->disk;

	for (uint32_t shard = 0; job->receipts && shard < job->shard_count; shard++)
		free(job->receipts[shard]);
	free(job->receipts);
	job->receipts = NULL;
	ps_checkpoint_summary_free(&job->summary);
	ps_bytes_free(&scheduler->checkpointer.pause.new_rounds);
}

static bool is_pausing(const struct ps_checkpointer *checkpointer)
{
	return checkpointer->phase >= PS_CHECKPOINT_WAITING && checkpointer->phase <= PS_CHECKPOINT_ADVANCING;
}

bool ps_checkpointer_is_before_cut(const struct ps_checkpointer *checkpointer)
{
	return (checkpointer->phase == PS_CHECKPOINT_PREPARING && !checkpointer->given_up) || is_pausing(checkpointer);
}

void ps_checkpointer_begin(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	assert(checkpointer->phase == PS_CHECKPOINT_IDLE && !checkpointer->awaited_count && !checkpointer->writers);
	checkpointer->attempt++;
	checkpointer->given_up = checkpointer->stuck = checkpointer->is_final = checkpointer->unsaved_at_cut = false;
	checkpointer->began_ns = scheduler->now_ns;
	checkpointer->deadline_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.timeout_ns);
	TAILQ_CONCAT(&checkpointer->waiters, &checkpointer->next_waiters, link);
	ps_registry_load_unopened(scheduler);
	scheduler->disk.summary.parent = scheduler->config.checkpoints.incremental ? checkpointer->last_number : 0;
	start_disk_phase(scheduler, PS_CHECKPOINT_PREPARING, PS_DISK_PREPARE);
}

/* The same attempt begins again, as far as its callers, SIGTERM and the job's end are concerned. */
static void repeat(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	bool is_final = checkpointer->is_final;

	checkpointer->repeats = false;
	checkpointer->attempt--;
	ps_checkpointer_begin(scheduler);
	checkpointer->is_final = is_final;
}

static void finish(struct ps_scheduler *scheduler)
{
	ps_checkpointer_free(scheduler);
	scheduler->checkpointer.phase = PS_CHECKPOINT_IDLE;
	scheduler->checkpointer.timer_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.every_ns);
	if (scheduler->checkpointer.repeats)
		repeat(scheduler);
	else if (!TAILQ_EMPTY(&scheduler->checkpointer.next_waiters) &&
	         scheduler->checkpointer.attempt != scheduler->checkpointer.last_attempt)
		ps_checkpointer_begin(scheduler);
}

/* Lets training go on. The checkpoint's folder is removed once no host is writing to it. */
static void abandon(struct ps_scheduler *scheduler, int status, uint64_t patience_ns)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	checkpointer->given_up = true;
	checkpointer->status = status;
	checkpointer->unsaved |= checkpointer->unsaved_at_cut;
	ps_pause_release(scheduler);
	checkpointer->deadline_ns = ps_after(scheduler->now_ns, patience_ns);
	if (is_pausing(checkpointer))
		start_disk_phase(scheduler, PS_CHECKPOINT_DISCARDING, PS_DISK_DISCARD);
	else if (checkpointer->phase == PS_CHECKPOINT_CUTTING)
		checkpointer->phase = PS_CHECKPOINT_WRITING;
}

/* Abandons the checkpoint, and fails its callers. */
TIL_PRINTF(3, 4) static void give_up(struct ps_scheduler *scheduler, int status, const char *format, ...)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	char why[TIL_ERROR_MAX];
	va_list arguments;

	if (checkpointer->given_up)
		return;
	va_start(arguments, format);
	vsnprintf(checkpointer->cause, sizeof(checkpointer->cause), format, arguments);
	va_end(arguments);
	snprintf(why, sizeof(why), "the checkpoint was given up, and any earlier one stands: %s", checkpointer->cause);
	til_log(TIL_LOG_WARNING, "%s", why);
	til_counter_add(&checkpointer->stats.failed, 1);
	ps_waiters_answer_all(&checkpointer->waiters, status, why);
	abandon(scheduler, status, scheduler->config.checkpoints.timeout_ns);
}

void ps_checkpointer_send_and_await(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                                    const struct ps_message *message)
{
	ps_message_put(&peer->out, message);
	scheduler->checkpointer.awaited_count += !peer->checkpoint_awaits;
	peer->checkpoint_awaits = true;
}

/* Fills in the manifest's step and positions. It copies them, as a worker may report newer ones during the write. */
static bool summarize(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *summary = &scheduler->disk.summary;
	uint32_t workers = scheduler->worker_capacity;

	while (workers > scheduler->worker_count && scheduler->workers[workers - 1].state == PS_SLOT_EMPTY &&
	       !scheduler->workers[workers - 1].position.bytes && !scheduler->workers[workers - 1].attached)
		workers--;
	scheduler->disk.shard_count = scheduler->map->count;
	scheduler->disk.receipts = calloc(scheduler->map->count, sizeof(char *));
	summary->positions = calloc(workers + 1, sizeof(*summary->positions));
	summary->states = calloc(workers + 1, sizeof(struct ps_state *));
	if (!scheduler->disk.receipts || !summary->positions || !summary->states)
		return false;
	summary->worker_count = workers;
	for (uint32_t rank = 0; rank < workers; rank++) {
		const struct ps_worker_slot *slot = &scheduler->workers[rank];

		summary->step = til_max(summary->step, slot->step);
		ps_state_assign(&summary->states[rank], slot->attached);
		if (!ps_position_set(&summary->positions[rank], slot->position.data, slot->position.bytes))
			return false;
	}
	return true;
}

static void cut_hosts(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *summary = &scheduler->disk.summary;
	struct ps_control_peer *peer;

	if (scheduler->checkpointer.has_promoted)
		summary->parent = 0;
	uint32_t distance = summary->parent ? (uint32_t)(summary->number - summary->parent) : 0;

	if (!summarize(scheduler)) {
		give_up(scheduler, -ENOMEM, "the scheduler ran out of memory");
		return;
	}
	scheduler->checkpointer.phase = PS_CHECKPOINT_CUTTING;
	scheduler->checkpointer.cut_ns = scheduler->now_ns;
	scheduler->checkpointer.unsaved_at_cut = scheduler->checkpointer.unsaved;
	scheduler->checkpointer.unsaved = false;
	/* The shards start a new record of changes here. If this checkpoint fails, the next must be full. */
	scheduler->checkpointer.last_number = 0;
	scheduler->checkpointer.has_promoted = false;
	PS_FOREACH_NODE (peer, scheduler) {
		if (!ps_peer_is_host(peer))
			continue;
		/* A table that is still being made holds no changes, and some host may yet refuse it. */
		ps_checkpointer_send_and_await(scheduler, peer,
		                               &(struct ps_message){.type = PS_CUT,
		                                                    .id = distance,
		                                                    .rank = scheduler->registry.concluded,
		                                                    .number = summary->number});
		peer->writing = true;
		scheduler->checkpointer.writers++;
	}
}

/* Moves on through every phase that has no node left to wait for. */
static void proceed(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	/* Servers cut the shards whose primary they are, so they must agree on which those are. */
	if (ps_pause_proceed(scheduler) && ps_map_is_published(scheduler) && !ps_moves_is_handing_over(scheduler))
		cut_hosts(scheduler);
	if (checkpointer->phase == PS_CHECKPOINT_CUTTING && !checkpointer->awaited_count) {
		ps_pause_release(scheduler);
		checkpointer->phase = PS_CHECKPOINT_WRITING;
		checkpointer->deadline_ns = ps_after(scheduler->now_ns, PS_DISK_TIMEOUT_NS);
	}
	if (checkpointer->phase == PS_CHECKPOINT_WRITING && !checkpointer->writers) {
		for (uint32_t shard = 0; shard < scheduler->disk.shard_count; shard++)
			if (!scheduler->disk.receipts[shard])
				give_up(scheduler, -EPROTO, "no server has written shard %u", shard);
		if (checkpointer->given_up)
			start_disk_phase(scheduler, PS_CHECKPOINT_DISCARDING, PS_DISK_DISCARD);
		else
			start_disk_phase(scheduler, PS_CHECKPOINT_COMMITTING, PS_DISK_COMMIT);
	}
}

void ps_checkpointer_stop_awaiting(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (!peer->checkpoint_awaits)
		return;
	assert(scheduler->checkpointer.awaited_count);
	peer->checkpoint_awaits = false;
	scheduler->checkpointer.awaited_count--;
	proceed(scheduler);
}

void ps_checkpointer_worker_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	/* A worker that dies does not say whether it has changed anything. */
	scheduler->checkpointer.unsaved |= scheduler->workers[peer->worker_rank].state == PS_SLOT_DIED;
	if (is_pausing(&scheduler->checkpointer))
		ps_checkpointer_stop_awaiting(scheduler, peer);
}

void ps_checkpointer_host_gone(struct ps_scheduler *scheduler, struct ps_control_peer *host)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	/* A server that has yet to cut would also save the shards that it takes over, which @host has written. */
	bool spoils_cut = checkpointer->phase == PS_CHECKPOINT_CUTTING && checkpointer->has_promoted;

	if (!host->writing && !spoils_cut)
		return;
	if (!checkpointer->given_up) {
		snprintf(checkpointer->cause, sizeof(checkpointer->cause), "%s was lost during it", host->name);
		til_log(TIL_LOG_INFO, "the checkpoint will be taken again, as %s", checkpointer->cause);
		checkpointer->repeats = true;
		abandon(scheduler, -ECONNABORTED, PS_DISK_TIMEOUT_NS);
	}
	checkpointer->writers -= host->writing;
	proceed(scheduler);
}

void ps_checkpointer_note_promotion(struct ps_scheduler *scheduler)
{
	scheduler->checkpointer.has_promoted = true;
}

static void give_up_for_host(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                             const struct ps_message *message)
{
	char cause[TIL_ERROR_MAX];

	give_up(scheduler, message->status, "%s: %s", peer->name, ps_message_text(message, cause, sizeof(cause)));
}

bool ps_checkpointer_cut_done(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                              const struct ps_message *message)
{
	if (!peer->writing)
		return false;
	if (message->status < 0)
		give_up_for_host(scheduler, peer, message);
	ps_checkpointer_stop_awaiting(scheduler, peer);
	return true;
}

static bool take_receipts(struct ps_scheduler *scheduler, const struct ps_message *message)
{
	const char *next = message->body, *end = next + message->bytes;

	for (uint32_t shard = 0; shard < scheduler->map->count; shard++) {
		if (!memchr(next, '\0', (size_t)(end - next)) || (*next && scheduler->disk.receipts[shard]))
			return false;
		if (*next && !(scheduler->disk.receipts[shard] = strdup(next)))
			give_up(scheduler, -ENOMEM, "the scheduler ran out of memory");
		next += strlen(next) + 1;
	}
	return next == end;
}

bool ps_checkpointer_written(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                             const struct ps_message *message)
{
	if (!peer->writing || peer->checkpoint_awaits)
		return false;
	if (message->status < 0)
		give_up_for_host(scheduler, peer, message);
	else if (!take_receipts(scheduler, message))
		return false;
	peer->writing = false;
	scheduler->checkpointer.writers--;
	if (scheduler->phase == PS_JOB_RUNNING)
		proceed(scheduler);
	return true;
}

void ps_checkpointer_disk_done(struct ps_scheduler *scheduler)
{
	struct ps_disk_job *job = &scheduler->disk;
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;

	if (job->task != PS_DISK_DISCARD && job->status < 0)
		give_up(scheduler, job->status, "%s", job->why);
	if (job->task == PS_DISK_PREPARE && !checkpointer->given_up) {
		ps_pause_begin(scheduler);
		proceed(scheduler);
		return;
	}
	/* A failed commit may have written the manifest, so its folder stays until the next PREPARE checks it. */
	if (job->task == PS_DISK_COMMIT && job->status >= 0) {
		til_log(TIL_LOG_INFO, "wrote checkpoint %llu, at step %llu, in %.3g s",
		        (unsigned long long)job->summary.number, (unsigned long long)job->summary.step,
		        ps_seconds(scheduler->now_ns - checkpointer->began_ns));
		checkpointer->last_number = checkpointer->saved_number = job->summary.number;
		checkpointer->saved_ns = checkpointer->cut_ns;
		__atomic_store_n(&checkpointer->stats.duration_ns, scheduler->now_ns - checkpointer->began_ns,
		                 __ATOMIC_RELAXED);
		til_counter_add(&checkpointer->stats.written, 1);
		ps_waiters_answer_all(&checkpointer->waiters, 0, "");
	}
	finish(scheduler);
}

const struct ps_checkpoint_stats *ps_scheduler_checkpoint_stats(const struct ps_scheduler *scheduler)
{
	return &scheduler->checkpointer.stats;
}

static bool is_awaited(const struct ps_control_peer *peer, const void *phase)
{
	return *(const enum ps_checkpoint_phase *)phase == PS_CHECKPOINT_WRITING ? peer->writing
	                                                                         : peer->checkpoint_awaits;
}

static void time_out(struct ps_scheduler *scheduler)
{
	struct ps_checkpointer *checkpointer = &scheduler->checkpointer;
	struct ps_rank_list awaited = ps_list_nodes(scheduler, is_awaited, &checkpointer->phase);
	double seconds = ps_seconds(scheduler->now_ns - checkpointer->began_ns);

	if (checkpointer->given_up) {
		checkpointer->repeats = false;
		TAILQ_CONCAT(&checkpointer->next_waiters, &checkpointer->waiters, link);
		ps_waiters_answer_all(&checkpointer->next_waiters, -EBUSY,
		                      "the disk is still busy with a checkpoint that was given up");
		checkpointer->stuck = true;
		checkpointer->deadline_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.timeout_ns);
	} else if (is_pausing(checkpointer)) {
		give_up(scheduler, -ETIMEDOUT, "%s within %.3g s; raise `checkpoint-timeout`",
		        ps_pause_delay(scheduler), seconds);
	} else {
		give_up(scheduler, -ETIMEDOUT, "it waited %.3g s for %s", seconds,
		        *awaited.text ? awaited.text : "the scheduler's disk");
	}
}

uint64_t ps_checkpointer_check_deadlines(struct ps_scheduler *scheduler)
{
	if (scheduler->now_ns >= scheduler->checkpointer.deadline_ns)
		time_out(scheduler);
	else if (scheduler->checkpointer.phase == PS_CHECKPOINT_WAITING ||
	         scheduler->checkpointer.phase == PS_CHECKPOINT_ADVANCING)
		proceed(scheduler);
	return til_min(ps_pause_tick(scheduler), scheduler->checkpointer.deadline_ns);
}
