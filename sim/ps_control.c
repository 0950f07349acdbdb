/** @file Control connections between simulated processes, and the scheduler at their far end. */
#include "ps_job.h"

#include "cluster/scheduler/disk.h"
#include <stdlib.h>
#include <string.h>

/* How often TCP tries again while the path is cut. */
#define RETRANSMIT_NS (10 * SIM_MS)

struct segment {
	STAILQ_ENTRY(segment) link;
	uint64_t due_ns;
	size_t bytes; /**< Of one whole message, or 0 for the end of the stream. */
	uint8_t data[];
};

struct end {
	struct sim_process *process;
	struct end *far;
	STAILQ_HEAD(, segment) arriving;
	bool is_closed;
};

struct sim_control {
	TAILQ_ENTRY(sim_control) link;
	struct end member, scheduler;
	struct ps_control_peer *peer;
};

static void send_segment(struct end *from, const void *data, size_t bytes)
{
	struct sim_job *job = from->process->job;

	if (from->far->is_closed)
		return;

	struct segment *segment = malloc(sizeof(*segment) + bytes);

	sim_require(segment);
	segment->due_ns = sim_now(job->sim) + SIM_CONTROL_NS + sim_job_jitter(job);
	segment->bytes = bytes;
	memcpy(segment->data, data, bytes);
	STAILQ_INSERT_TAIL(&from->far->arriving, segment, link);
	sim_wake_by(from->far->process->node, segment->due_ns);
}

/* One message at a time, because the tap may kill the sender after any of them. */
static void send_output(struct end *from, struct ps_bytes *out)
{
	struct sim_job *job = from->process->job;
	struct ps_message message;

	while (!from->is_closed && ps_message_peek(out, PS_MAX_MAIL, &message) > 0) {
		send_segment(from, out->data + out->begin, PS_HEADER_BYTES + message.bytes);
		if (job->tap)
			job->tap(job->tap_context, from->process, from->far->process, &message);
		ps_bytes_consume(out, PS_HEADER_BYTES + message.bytes);
	}
}

/** The next segment that has arrived, to free(). Otherwise NULL, and @p next_ns is lowered to when one may have. */
static struct segment *take_segment(struct end *end, uint64_t now_ns, uint64_t *next_ns)
{
	struct segment *segment = STAILQ_FIRST(&end->arriving);

	if (!segment)
		return NULL;
	if (segment->due_ns <= now_ns && !sim_reaches(end->far->process->node, end->process->node))
		segment->due_ns = now_ns + RETRANSMIT_NS;
	if (segment->due_ns > now_ns) {
		*next_ns = til_min(*next_ns, segment->due_ns);
		return NULL;
	}
	STAILQ_REMOVE_HEAD(&end->arriving, link);
	return segment;
}

static void close_end(struct end *end)
{
	if (end->is_closed)
		return;
	send_segment(end, "", 0);
	end->is_closed = true;
	for (struct segment *segment; (segment = STAILQ_FIRST(&end->arriving));) {
		STAILQ_REMOVE_HEAD(&end->arriving, link);
		free(segment);
	}
}

static int dial(struct sim_process *process)
{
	struct sim_process *listener = process->job->scheduler;
	struct sim_control *control;

	if (!sim_reaches(process->node, listener->node) || !sim_reaches(listener->node, process->node))
		return -EHOSTUNREACH;
	if (sim_process_has_ended(listener))
		return -ECONNREFUSED;
	control = calloc(1, sizeof(*control));
	sim_require(control);
	control->member = (struct end){process, &control->scheduler};
	control->scheduler = (struct end){listener, &control->member};
	STAILQ_INIT(&control->member.arriving);
	STAILQ_INIT(&control->scheduler.arriving);
	control->peer = ps_scheduler_accept(listener->scheduler, "", control);
	sim_require(control->peer);
	TAILQ_INSERT_TAIL(&listener->accepted, control, link);
	process->control = control;
	return 0;
}

static void hang_up(struct sim_process *process, uint64_t now_ns)
{
	close_end(&process->control->member);
	process->control = NULL;
	ps_member_lose(process->ps->member, 0, now_ns);
}

void sim_control_flush(struct sim_process *process)
{
	if (process->control)
		send_output(&process->control->member, ps_member_output(process->ps->member));
}

uint64_t sim_control_step_member(struct sim_process *process, uint64_t now_ns)
{
	struct ps_member *member = process->ps->member;
	uint64_t next_ns = TIL_NEVER;
	struct segment *segment;

	while (process->control && (segment = take_segment(&process->control->member, now_ns, &next_ns))) {
		if (segment->bytes)
			ps_member_receive(member, segment->data, segment->bytes, now_ns);
		else
			hang_up(process, now_ns);
		free(segment);
		next_ns = now_ns;
		/* The background thread takes a while to wake for what the message may have given it. */
		if (process->task_ns <= now_ns)
			process->task_ns = now_ns + sim_job_jitter(process->job);
	}
	next_ns = til_min(next_ns, ps_member_tick(member, now_ns));
	if (ps_member_connection(member) == PS_CONNECTION_CLOSING && process->control) {
		hang_up(process, now_ns);
		return now_ns;
	}
	if (ps_member_connection(member) != PS_CONNECTION_WANTED)
		return next_ns;
	if (now_ns < process->dial_ns)
		return til_min(next_ns, process->dial_ns);

	int status = dial(process);

	if (status)
		ps_member_lose(member, status, now_ns);
	else
		ps_member_connected(member, now_ns);
	return now_ns;
}

static void drop_peer(struct sim_process *process, struct sim_control *control, uint64_t now_ns)
{
	close_end(&control->scheduler);
	ps_scheduler_lose(process->scheduler, control->peer, now_ns);
}

static uint64_t step_disk(struct sim_process *process, uint64_t now_ns)
{
	if (!process->disk_job) {
		process->disk_job = ps_scheduler_take_disk_job(process->scheduler);
		process->disk_ns =
		        process->disk_job ? now_ns + SIM_CONTROL_NS + sim_job_jitter(process->job) : TIL_NEVER;
	}
	if (now_ns < process->disk_ns)
		return process->disk_ns;
	ps_disk_job_run(process->disk_job, &process->disk_lock);
	process->disk_job = NULL;
	ps_scheduler_disk_done(process->scheduler, now_ns);
	return now_ns;
}

uint64_t sim_control_step_scheduler(struct sim_process *process, uint64_t now_ns)
{
	uint64_t next_ns = TIL_NEVER;
	struct sim_control *control;
	struct segment *segment;

	TAILQ_FOREACH (control, &process->accepted, link) {
		while ((segment = take_segment(&control->scheduler, now_ns, &next_ns))) {
			if (segment->bytes)
				ps_scheduler_receive(process->scheduler, control->peer, segment->data, segment->bytes,
				                     now_ns);
			else
				drop_peer(process, control, now_ns);
			free(segment);
		}
	}
	next_ns = til_min(next_ns, ps_scheduler_tick(process->scheduler, now_ns));
	next_ns = til_min(next_ns, step_disk(process, now_ns));
	while (!sim_process_has_ended(process) && (control = ps_scheduler_take_pending(process->scheduler))) {
		send_output(&control->scheduler, ps_control_peer_output(control->peer));
		if (ps_control_peer_is_closing(control->peer)) {
			drop_peer(process, control, now_ns);
			next_ns = now_ns;
		}
	}
	return next_ns;
}

void sim_control_close_all(struct sim_process *process)
{
	struct sim_control *control;

	if (process->control)
		close_end(&process->control->member);
	process->control = NULL;
	TAILQ_FOREACH (control, &process->accepted, link)
		close_end(&control->scheduler);
}

void sim_control_free(struct sim_process *process)
{
	for (struct sim_control *control = TAILQ_FIRST(&process->accepted), *next; control; control = next) {
		next = TAILQ_NEXT(control, link);
		free(control);
	}
}
