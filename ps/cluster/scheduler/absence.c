/*
 * A scheduler of a job with replicas that was itself paused or cut off. After `heartbeat-timeout` the nodes hang up and
 * dial for another, which it would take for their deaths. So after half that time it resigns: it closes their
 * connections without a word and fails only its own process, which is then started again as after a crash.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>

static bool may_resign(const struct ps_scheduler *scheduler)
{
	return ps_has_replicas(scheduler) && scheduler->phase == PS_JOB_RUNNING && scheduler->local;
}

static void resign(struct ps_scheduler *scheduler, const char *how)
{
	struct ps_control_peer *peer;
	char why[TIL_ERROR_MAX];

	scheduler->phase = PS_JOB_FAILED;
	scheduler->has_resigned = true;
	TAILQ_FOREACH (peer, &scheduler->peers, link)
		if (peer != scheduler->local)
			ps_scheduler_hang_up(peer);
	/* tillite-server chooses its exit status by these words. */
	snprintf(why, sizeof(why),
	         "the scheduler %s for over half of `heartbeat-timeout` (%.3g s), so the job goes on without it; "
	         "start it again with the same settings",
	         how, ps_seconds(scheduler->config.heartbeat_timeout_ns));
	ps_message_put_text(&scheduler->local->out, (struct ps_message){.type = PS_FAILED, .status = -ECONNABORTED},
	                    why);
}

void ps_scheduler_note_pause(struct ps_scheduler *scheduler, uint64_t paused_ns)
{
	if (may_resign(scheduler) && paused_ns > scheduler->config.heartbeat_timeout_ns / 2)
		resign(scheduler, "was paused");
}

/* A server on the scheduler's own host could not be cut off from it, and the job then goes on with that one. */
void ps_absence_check_link(struct ps_scheduler *scheduler)
{
	const struct ps_control_peer *peer;

	if (!may_resign(scheduler))
		return;
	PS_FOREACH_NODE (peer, scheduler) {
		bool is_near = peer == scheduler->local || ps_shares_host(&peer->hello, &scheduler->local->hello);

		if (is_near ? ps_peer_is_host(peer) : peer->missed_heartbeats <= (PS_HEARTBEATS_PER_TIMEOUT + 1) / 2)
			return;
	}
	resign(scheduler, "has heard from no other host");
}
