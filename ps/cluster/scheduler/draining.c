/*
 * Draining a server: its copies move to the others, and it then ends. Whoever wants that asks again and again, on a new
 * connection each time, so the scheduler keeps nothing for the asker and a restarted one is simply asked anew.
 */
#include "cluster/scheduler/internal.h"

#include <errno.h>

static uint32_t count_staying(const struct ps_scheduler *scheduler)
{
	uint32_t count = 0;

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		const struct ps_control_peer *server = scheduler->servers[rank];

		count += server && server->started && !server->is_draining;
	}
	return count;
}

int ps_draining_ask(struct ps_scheduler *scheduler, uint32_t rank, uint32_t *process)
{
	if (!ps_has_replicas(scheduler))
		return til_fail(-EINVAL,
		                "the job has one copy of each shard; only one with `replicas` = 2 can drain a server");
	if (scheduler->phase != PS_JOB_RUNNING)
		return til_fail(-EAGAIN,
		                scheduler->phase < PS_JOB_RUNNING ? "the job is still starting" : "the job has ended");
	struct ps_control_peer *server = rank < scheduler->host_count ? scheduler->servers[rank] : NULL;

	if (*process && (!server || server->incarnation + 1 != *process))
		return 0;
	if (!server || !server->started)
		return til_fail(-ENOENT, "the job has no server %u", rank);
	if (!server->is_draining && count_staying(scheduler) <= scheduler->config.replicas)
		return til_fail(-EBUSY, "fewer than 2 servers would stay, and each shard needs 2; add a server first");
	if (!server->is_draining)
		til_log(TIL_LOG_INFO, "draining %s", server->name);
	server->is_draining = scheduler->replication.is_uneven = true;
	*process = server->incarnation + 1;
	return til_fail(-EINPROGRESS, "%s is still being drained", server->name);
}

static void dismiss(struct ps_scheduler *scheduler, struct ps_control_peer *server)
{
	til_log(TIL_LOG_INFO, "%s is drained, and leaves the job", server->name);
	ps_message_put(&server->out, &(struct ps_message){.type = PS_END});
	server->closing = true;
	ps_presence_forget(scheduler, server);
	ps_map_edit(scheduler);
	ps_servers_stop_awaiting(scheduler, server);
	ps_barriers_review(scheduler);
}

/* While the map is withheld, a primary may still wait for its former backup on @server. */
static bool is_drained(const struct ps_scheduler *scheduler, const struct ps_control_peer *server)
{
	return !ps_map_has_copy_on(scheduler->map, server->host) && !ps_map_is_withheld(scheduler) && !server->writing;
}

void ps_draining_review(struct ps_scheduler *scheduler)
{
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		struct ps_control_peer *server = scheduler->servers[rank];

		if (!server || !server->is_draining)
			continue;
		if (count_staying(scheduler) < scheduler->config.replicas) {
			til_log(TIL_LOG_WARNING, "%s is no longer drained, as fewer than 2 servers would stay",
			        server->name);
			server->is_draining = false;
		} else if (is_drained(scheduler, server)) {
			dismiss(scheduler, server);
		}
	}
}
