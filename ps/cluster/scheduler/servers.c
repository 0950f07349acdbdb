/* The servers of a job with replicas, which may join and go while it runs. */
#include "cluster/scheduler/internal.h"

#include <errno.h>

uint32_t ps_servers_count(const struct ps_scheduler *scheduler)
{
	uint32_t count = 0;

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++)
		count += scheduler->servers[rank] &&
		         (scheduler->servers[rank]->started || scheduler->phase < PS_JOB_RUNNING);
	return count;
}

static int check_reach(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	const struct ps_control_peer *peer;

	PS_FOREACH_NODE (peer, scheduler)
		if (peer->roles & ~TIL_PS_SCHEDULER && peer->started && !peer->has_network_port &&
		    !ps_shares_host(&peer->hello, hello))
			return til_fail(-ENETUNREACH,
			                "%s has no network port, so only a server on its own host can join; set "
			                "`interface` on the job's processes",
			                peer->name);
	return 0;
}

int ps_servers_admit(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	uint32_t capacity = scheduler->host_capacity;
	int status = check_reach(scheduler, hello);

	if (status)
		return status;
	if (hello->rank != PS_ANY_RANK && hello->rank >= capacity)
		return til_fail(-EINVAL, "rank %u is out of range: the job has room for %u servers", hello->rank,
		                capacity);
	/* It is told to retry, because the server in that rank may be dead and not yet noticed. */
	if (hello->rank != PS_ANY_RANK)
		return scheduler->servers[hello->rank]
		               ? til_fail(-EAGAIN, "its rank is held by %s", scheduler->servers[hello->rank]->name)
		               : (int)hello->rank;
	for (uint32_t rank = 0; rank < capacity; rank++)
		if (!scheduler->servers[rank])
			return (int)rank;
	return til_fail(-EBUSY, "the job has room for %u servers, and has them all; drain one first", capacity);
}

void ps_servers_welcome(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank)
{
	bool replaces = rank < scheduler->host_count;

	scheduler->servers[rank] = peer;
	scheduler->host_count = (uint32_t)til_max(scheduler->host_count, rank + 1);
	peer->server_rank = peer->host = (int)rank;
	peer->lcores = peer->hello.lcores;
	/* The rank's last holder raised the epoch as it went, and epochs outlast the scheduler. */
	peer->incarnation = scheduler->map->epoch;
	ps_welcome_newcomer(scheduler, peer, replaces);
}

void ps_servers_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	ps_map_edit(scheduler);
	ps_map_send(scheduler, peer);
	if (scheduler->phase != PS_JOB_RUNNING)
		return;
	til_log(TIL_LOG_INFO, "%s has joined", peer->name);
	ps_servers_check_machines(scheduler);
	ps_presence_brief_host(scheduler, peer);
	ps_readers_brief_host(scheduler, peer);
	ps_registry_brief_host(scheduler, peer);
	scheduler->replication.is_uneven = true;
}

void ps_servers_stop_awaiting(struct ps_scheduler *scheduler, struct ps_control_peer *server)
{
	ps_presence_host_gone(scheduler, server);
	ps_registry_host_gone(scheduler, server);
	ps_checkpointer_host_gone(scheduler, server);
}

void ps_servers_check_machines(struct ps_scheduler *scheduler)
{
	const struct ps_control_peer *first = NULL, *beside_scheduler = NULL;
	bool one_machine = true;

	if (!ps_has_replicas(scheduler) || !scheduler->local || scheduler->replication.has_warned)
		return;
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		const struct ps_control_peer *server = scheduler->servers[rank];

		if (!server)
			continue;
		first = first ? first : server;
		one_machine &= ps_shares_machine(&server->hello, &first->hello);
		if (!beside_scheduler && ps_shares_machine(&server->hello, &scheduler->local->hello))
			beside_scheduler = server;
	}
	if (!first || (!one_machine && !beside_scheduler))
		return;
	scheduler->replication.has_warned = true;
	if (one_machine)
		til_log(TIL_LOG_WARNING, "%s on %s, so the job can survive the loss of a server, but not of that host",
		        beside_scheduler ? "the scheduler shares a host with every server" : "every server is",
		        first->hello.hostname);
	else
		til_log(TIL_LOG_WARNING,
		        "the scheduler shares a host with %s, so the job cannot survive the loss of that host; run the "
		        "scheduler on a host that has no server",
		        beside_scheduler->name);
}
