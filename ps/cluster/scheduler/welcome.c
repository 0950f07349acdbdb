/* The WELCOME message, which tells a node its ranks and the shape of the job. */
#include "cluster/scheduler/internal.h"

#include <stdlib.h>
#include <string.h>

static int compare_machines(const void *a, const void *b)
{
	return strcmp((*(struct ps_control_peer *const *)a)->hello.machine,
	              (*(struct ps_control_peer *const *)b)->hello.machine);
}

/* Finds out whether the job spans machines or network namespaces, and how many busy threads each machine has. */
static void survey_machines(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *nodes[PS_MAX_WORKERS + PS_MAX_SERVERS], *peer;
	size_t count = 0;

	/* A process that is only the scheduler moves no tensors, so its machine does not matter. */
	PS_FOREACH_NODE (peer, scheduler)
		if (peer->roles & ~TIL_PS_SCHEDULER)
			nodes[count++] = peer;
	qsort(nodes, count, sizeof(struct ps_control_peer *), compare_machines);
	scheduler->one_host = scheduler->one_machine = !count || !compare_machines(&nodes[0], &nodes[count - 1]);
	for (size_t first = 0, end = 0; first < count;) {
		uint32_t busy_threads = 0;

		for (; end < count && !compare_machines(&nodes[first], &nodes[end]); end++) {
			peer = nodes[end];
			scheduler->one_host &= peer->hello.network == nodes[0]->hello.network;
			busy_threads += !!(peer->roles & TIL_PS_WORKER) +
			                (peer->roles & TIL_PS_SERVER ? peer->hello.lcores : 0);
		}
		while (first < end)
			nodes[first++]->busy_threads_on_host = busy_threads;
	}
}

struct ps_control_welcome ps_welcome_describe_job(const struct ps_scheduler *scheduler,
                                                  const struct ps_control_peer *peer)
{
	struct ps_control_welcome welcome = {.membership = {.worker_rank = peer->worker_rank,
	                                                    .server_rank = peer->server_rank,
	                                                    .worker_count = scheduler->worker_count,
	                                                    .worker_capacity = scheduler->worker_capacity,
	                                                    .reader_capacity = scheduler->config.max_readers,
	                                                    .server_count = scheduler->config.servers,
	                                                    .replicas = scheduler->config.replicas,
	                                                    .host = peer->host,
	                                                    .lcores = peer->lcores,
	                                                    .host_capacity = scheduler->host_capacity,
	                                                    .busy_threads_on_host = peer->busy_threads_on_host,
	                                                    .one_host = scheduler->one_host,
	                                                    .elastic = scheduler->config.elastic,
	                                                    .restored_number = scheduler->restored.number,
	                                                    .restored_step = scheduler->restored.step}};

	welcome.membership.tracks_changes = scheduler->config.checkpoints.incremental;
	welcome.one_machine = scheduler->one_machine;
	memcpy(welcome.membership.token, scheduler->config.data_token, PS_TOKEN_BYTES);
	memcpy(welcome.membership.translation, scheduler->translation, PS_TRANSLATION_SIZE);
	memcpy(welcome.scheduler_name, scheduler->local_name, PS_NAME_SIZE);
	memcpy(welcome.scheduler_address, scheduler->address, PS_ADDRESS_SIZE);
	return welcome;
}

void ps_welcome_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer, struct ps_control_welcome *welcome)
{
	struct ps_bytes body = {0};
	struct ps_codec codec = {.out = &body};

	ps_code_welcome(&codec, welcome);
	ps_code_map(&codec, &scheduler->map, scheduler->host_count);
	ps_message_put_body(&peer->out, (struct ps_message){.type = PS_WELCOME}, &body);
}

static void welcome_node(struct ps_scheduler *scheduler, struct ps_control_peer *peer, bool replacement)
{
	struct ps_control_welcome welcome = ps_welcome_describe_job(scheduler, peer);

	welcome.membership.replacement = replacement;
	welcome.membership.incarnation = peer->incarnation;
	memcpy(welcome.checkpoint_dir, scheduler->config.checkpoints.dir, PS_PATH_SIZE);
	if (peer->worker_rank >= 0) {
		const struct ps_position *position = &scheduler->workers[peer->worker_rank].position;

		if (scheduler->phase == PS_JOB_RUNNING)
			welcome.membership.incarnation = scheduler->workers[peer->worker_rank].incarnation + 1;
		else
			welcome.membership.has_restored_state = scheduler->workers[peer->worker_rank].attached;
		welcome.membership.restored_position_bytes = position->bytes;
		if (position->bytes)
			memcpy(welcome.position, position->data, position->bytes);
	}
	ps_welcome_send(scheduler, peer, &welcome);
}

void ps_welcome_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer, bool replacement)
{
	ps_peer_set_name(scheduler, peer);
	survey_machines(scheduler);
	welcome_node(scheduler, peer, replacement);
}

void ps_welcome_everyone(struct ps_scheduler *scheduler)
{
	struct ps_control_peer *peer;

	survey_machines(scheduler);
	PS_FOREACH_NODE (peer, scheduler)
		welcome_node(scheduler, peer, false);
}
