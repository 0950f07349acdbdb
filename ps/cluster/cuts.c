/*
 * A checkpoint, from the request to the manifest:
 *
 *   PREPARING   make its folder
 *   HOLDING     each worker names the earliest step that it can stop at
 *   ADVANCING   all go on to the latest of those, and report their positions
 *   CUTTING     each host freezes its shards; then the workers are released
 *   WRITING     each host writes, and returns receipts
 *   COMMITTING  the manifest makes it whole; or DISCARDING, if it was given up
 */
#include "cluster/scheduler_parts.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static void ask_disk(struct ps_scheduler *scheduler, enum ps_cut_phase phase, enum ps_disk_task task)
{
	scheduler->cut.phase = phase;
	scheduler->disk.task = task;
	scheduler->disk_wanted = true;
}

void ps_cuts_free(struct ps_scheduler *scheduler)
{
	struct ps_disk_job *job = &scheduler->disk;

	for (uint32_t shard = 0; job->receipts && shard < job->shard_count; shard++)
		free(job->receipts[shard]);
	free(job->receipts);
	job->receipts = NULL;
	ps_checkpoint_summary_free(&job->summary);
}

static void begin(struct ps_scheduler *scheduler)
{
	struct ps_cut *cut = &scheduler->cut;

	cut->attempt++;
	cut->given_up = cut->stuck = false;
	cut->step = 0;
	cut->began_ns = scheduler->now_ns;
	cut->deadline_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.timeout_ns);
	TAILQ_CONCAT(&cut->waiters, &cut->next_waiters, link);
	ps_registry_load_unopened(scheduler);
	ask_disk(scheduler, PS_CUT_PREPARING, PS_DISK_PREPARE);
}

static void finish(struct ps_scheduler *scheduler)
{
	ps_cuts_free(scheduler);
	scheduler->cut.phase = PS_CUT_IDLE;
	scheduler->cut.timer_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.every_ns);
	if (!TAILQ_EMPTY(&scheduler->cut.next_waiters) && scheduler->cut.attempt != scheduler->cut.last_attempt)
		begin(scheduler);
}

static void release_workers(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler) {
		if (peer->holding)
			ps_message_put(&peer->out, &(struct ps_message){.type = PS_RELEASE});
		peer->holding = peer->owes_checkpoint = false;
	}
	scheduler->cut.owing = 0;
}

/* The folder goes once nobody is writing to it. */
TIL_PRINTF(3, 4) static void give_up(struct ps_scheduler *scheduler, int status, const char *format, ...)
{
	struct ps_cut *cut = &scheduler->cut;
	char cause[TIL_ERROR_MAX], why[TIL_ERROR_MAX];
	va_list arguments;

	if (cut->given_up)
		return;
	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	snprintf(why, sizeof(why), "the checkpoint was given up, and any earlier one stands: %s", cause);
	til_log(TIL_LOG_WARNING, "%s", why);
	cut->given_up = true;
	ps_waiters_answer_all(&cut->waiters, status, why);
	release_workers(scheduler);
	cut->deadline_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.timeout_ns);
	if (cut->phase == PS_CUT_HOLDING || cut->phase == PS_CUT_ADVANCING)
		ask_disk(scheduler, PS_CUT_DISCARDING, PS_DISK_DISCARD);
	else if (cut->phase == PS_CUT_CUTTING)
		cut->phase = PS_CUT_WRITING;
}

static void owe(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	ps_message_put(&peer->out, message);
	peer->owes_checkpoint = true;
	scheduler->cut.owing++;
}

static void hold_workers(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	scheduler->cut.phase = PS_CUT_HOLDING;
	PS_FOREACH_NODE (peer, scheduler) {
		peer->holding = peer->roles & TIL_PS_WORKER && peer->has_hosts;
		if (peer->holding)
			owe(scheduler, peer, &(struct ps_message){.type = PS_HOLD, .id = scheduler->cut.attempt});
	}
}

static void advance_workers(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	scheduler->cut.phase = PS_CUT_ADVANCING;
	if (!scheduler->registry.has_sync)
		scheduler->cut.step = TIL_NEVER;
	PS_FOREACH_NODE (peer, scheduler)
		if (peer->holding && peer->roles & TIL_PS_WORKER)
			owe(scheduler, peer, &(struct ps_message){.type = PS_ADVANCE, .number = scheduler->cut.step});
}

/* The positions are copied now: a worker may report a later one while the files are written. */
static bool summarize(struct ps_scheduler *scheduler)
{
	struct ps_checkpoint_summary *summary = &scheduler->disk.summary;
	uint32_t workers = scheduler->worker_capacity;

	while (workers > scheduler->worker_count && scheduler->workers[workers - 1].state == PS_SEAT_EMPTY &&
	       !scheduler->workers[workers - 1].position.bytes)
		workers--;
	scheduler->disk.shard_count = scheduler->shard_count;
	scheduler->disk.receipts = calloc(scheduler->shard_count, sizeof(char *));
	summary->positions = calloc(workers + 1, sizeof(*summary->positions));
	if (!scheduler->disk.receipts || !summary->positions)
		return false;
	summary->worker_count = workers;
	for (uint32_t rank = 0; rank < workers; rank++) {
		const struct ps_seat *seat = &scheduler->workers[rank];

		if (seat->step > summary->step)
			summary->step = seat->step;
		if (!ps_position_set(&summary->positions[rank], seat->position.data, seat->position.bytes))
			return false;
	}
	return true;
}

static void cut_hosts(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	if (!summarize(scheduler)) {
		give_up(scheduler, -ENOMEM, "the scheduler ran out of memory");
		return;
	}
	scheduler->cut.phase = PS_CUT_CUTTING;
	PS_FOREACH_NODE (peer, scheduler) {
		if (!peer->own_shards)
			continue;
		owe(scheduler, peer, &(struct ps_message){.type = PS_CUT, .number = scheduler->disk.summary.number});
		peer->writing = true;
		scheduler->cut.writers++;
	}
}

/* Pass every phase that waits for nobody. */
static void proceed(struct ps_scheduler *scheduler)
{
	struct ps_cut *cut = &scheduler->cut;

	if (cut->phase == PS_CUT_HOLDING && !cut->owing)
		advance_workers(scheduler);
	if (cut->phase == PS_CUT_ADVANCING && !cut->owing)
		cut_hosts(scheduler);
	if (cut->phase == PS_CUT_CUTTING && !cut->owing) {
		release_workers(scheduler);
		cut->phase = PS_CUT_WRITING;
		cut->deadline_ns = ps_after(scheduler->now_ns, PS_DISK_PATIENCE_NS);
	}
	if (cut->phase == PS_CUT_WRITING && !cut->writers) {
		if (cut->given_up)
			ask_disk(scheduler, PS_CUT_DISCARDING, PS_DISK_DISCARD);
		else
			ask_disk(scheduler, PS_CUT_COMMITTING, PS_DISK_COMMIT);
	}
}

static void settle_debt(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (!peer->owes_checkpoint)
		return;
	peer->owes_checkpoint = false;
	scheduler->cut.owing--;
	proceed(scheduler);
}

static bool is_before_the_cut(const struct ps_cut *cut)
{
	return cut->phase != PS_CUT_IDLE && cut->phase < PS_CUT_CUTTING && !cut->given_up;
}

static void stop_job(struct ps_scheduler *scheduler)
{
	ps_scheduler_fail(scheduler, -ECONNABORTED, "the job was stopped by SIGTERM");
}

void ps_scheduler_save_and_stop(struct ps_scheduler *scheduler)
{
	struct ps_cut *cut = &scheduler->cut;

	if (scheduler->phase == PS_JOB_RUNNING && *scheduler->config.checkpoints.dir)
		cut->last_attempt = cut->attempt + !is_before_the_cut(cut);
	else if (scheduler->phase != PS_JOB_ENDED)
		stop_job(scheduler);
}

void ps_cuts_ask(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request)
{
	struct ps_cut *cut = &scheduler->cut;
	struct ps_waiters *waiters = is_before_the_cut(cut) ? &cut->waiters : &cut->next_waiters;

	if (!*scheduler->config.checkpoints.dir)
		ps_control_peer_reply(peer, request, -EINVAL, 0,
		                      "the job has no place for checkpoints; set `checkpoint-dir`");
	else if (scheduler->phase != PS_JOB_RUNNING)
		ps_control_peer_reply(peer, request, -EPIPE, 0, "the job has ended; ask for a checkpoint before that");
	else if (ps_waiters_add(scheduler, waiters, peer, request, TIL_NEVER) && cut->phase == PS_CUT_IDLE)
		begin(scheduler);
}

bool ps_cuts_request(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	ps_cuts_ask(scheduler, peer, message->id);
	return true;
}

bool ps_cuts_held(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_cut *cut = &scheduler->cut;

	if (cut->phase == PS_CUT_HOLDING && message->id == cut->attempt && peer->owes_checkpoint) {
		if (message->number > cut->step)
			cut->step = message->number;
		settle_debt(scheduler, peer);
	}
	return true;
}

/* Also sent unasked, by a worker that is about to leave. */
bool ps_cuts_reached(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	struct ps_cut *cut = &scheduler->cut;

	if (peer->worker_rank < 0 || message->bytes > TIL_PS_POSITION_MAX)
		return false;
	struct ps_seat *seat = &scheduler->workers[peer->worker_rank];

	seat->step = message->number;
	if (!ps_position_set(&seat->position, message->body, message->bytes))
		ps_scheduler_fail(scheduler, -ENOMEM, "the scheduler ran out of memory");
	else if (cut->phase == PS_CUT_ADVANCING && (cut->step == TIL_NEVER || seat->step >= cut->step))
		settle_debt(scheduler, peer);
	return true;
}

void ps_cuts_worker_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	if (scheduler->cut.phase == PS_CUT_HOLDING || scheduler->cut.phase == PS_CUT_ADVANCING)
		settle_debt(scheduler, peer);
}

static void give_up_for_host(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                             const struct ps_message *message)
{
	char cause[TIL_ERROR_MAX];

	give_up(scheduler, message->status, "%s: %s", peer->name, ps_message_text(message, cause, sizeof(cause)));
}

bool ps_cuts_cut_done(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (!peer->writing)
		return false;
	if (message->status < 0)
		give_up_for_host(scheduler, peer, message);
	settle_debt(scheduler, peer);
	return true;
}

static bool take_receipts(struct ps_scheduler *scheduler, const struct ps_control_peer *peer,
                          const struct ps_message *message)
{
	const char *next = message->body, *end = next + message->bytes;

	for (uint32_t shard = peer->first_shard; shard < peer->first_shard + peer->own_shards; shard++) {
		if (!memchr(next, '\0', (size_t)(end - next)))
			return false;
		scheduler->disk.receipts[shard] = strdup(next);
		if (!scheduler->disk.receipts[shard])
			give_up(scheduler, -ENOMEM, "the scheduler ran out of memory");
		next += strlen(next) + 1;
	}
	return next == end;
}

bool ps_cuts_written(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const struct ps_message *message)
{
	if (!peer->writing || peer->owes_checkpoint)
		return false;
	peer->writing = false;
	scheduler->cut.writers--;
	if (message->status < 0)
		give_up_for_host(scheduler, peer, message);
	else if (!take_receipts(scheduler, peer, message))
		return false;
	if (scheduler->phase == PS_JOB_RUNNING)
		proceed(scheduler);
	return true;
}

void ps_cuts_disk_done(struct ps_scheduler *scheduler)
{
	struct ps_disk_job *job = &scheduler->disk;
	struct ps_cut *cut = &scheduler->cut;

	if (job->task != PS_DISK_DISCARD && job->status < 0)
		give_up(scheduler, job->status, "%s", job->why);
	if (job->task == PS_DISK_PREPARE && !cut->given_up) {
		hold_workers(scheduler);
		proceed(scheduler);
		return;
	}
	/* A failed commit may have got as far as the manifest, so its folder is left for the next PREPARE to judge. */
	if (job->task == PS_DISK_COMMIT && job->status >= 0) {
		til_log(TIL_LOG_INFO, "wrote checkpoint %llu, at step %llu, in %.3g s",
		        (unsigned long long)job->summary.number, (unsigned long long)job->summary.step,
		        ps_seconds(scheduler->now_ns - cut->began_ns));
		ps_waiters_answer_all(&cut->waiters, 0, "");
	}
	finish(scheduler);
}

static bool is_awaited(const struct ps_control_peer *peer, const void *phase)
{
	return *(const enum ps_cut_phase *)phase == PS_CUT_WRITING ? peer->writing : peer->owes_checkpoint;
}

static void time_out(struct ps_scheduler *scheduler)
{
	struct ps_cut *cut = &scheduler->cut;
	struct ps_rank_list awaited = ps_list_nodes(scheduler, is_awaited, &cut->phase);
	double seconds = ps_seconds(scheduler->now_ns - cut->began_ns);

	if (cut->given_up) {
		ps_waiters_answer_all(&cut->next_waiters, -EBUSY,
		                      "the disk is still busy with a checkpoint that was given up");
		cut->stuck = true;
		cut->deadline_ns = ps_after(scheduler->now_ns, scheduler->config.checkpoints.timeout_ns);
	} else if (cut->phase == PS_CUT_ADVANCING && cut->step != TIL_NEVER) {
		give_up(scheduler, -ETIMEDOUT, "%s did not finish step %llu within %.3g s; raise `checkpoint-timeout`",
		        awaited.text, (unsigned long long)cut->step, seconds);
	} else {
		give_up(scheduler, -ETIMEDOUT, "it waited %.3g s for %s", seconds,
		        *awaited.text ? awaited.text : "the scheduler's disk");
	}
}

uint64_t ps_cuts_tick(struct ps_scheduler *scheduler)
{
	const struct ps_checkpoint_policy *policy = &scheduler->config.checkpoints;
	struct ps_cut *cut = &scheduler->cut;

	if (cut->last_attempt && (cut->phase == PS_CUT_IDLE ? cut->attempt >= cut->last_attempt : cut->stuck)) {
		stop_job(scheduler);
		return TIL_NEVER;
	}
	if (cut->phase == PS_CUT_IDLE && cut->last_attempt) {
		begin(scheduler);
	} else if (cut->phase == PS_CUT_IDLE) {
		if (!*policy->dir || !policy->every_ns || !scheduler->workers_present || !scheduler->registry.count ||
		    scheduler->registry.restoring)
			return TIL_NEVER;
		if (scheduler->now_ns < cut->timer_ns)
			return cut->timer_ns;
		begin(scheduler);
	} else if (scheduler->now_ns >= cut->deadline_ns) {
		time_out(scheduler);
	}
	return cut->deadline_ns;
}
