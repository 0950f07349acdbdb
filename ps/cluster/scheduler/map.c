/* The job's partition map: making the first, and sending it to the nodes. */
#include "cluster/scheduler/internal.h"

#include "protocol/placement.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct ps_control_peer *host_at(const struct ps_scheduler *scheduler, uint32_t rank)
{
	return scheduler->config.servers ? scheduler->servers[rank] : scheduler->workers[rank].peer;
}

int ps_map_create(struct ps_scheduler *scheduler)
{
	uint32_t shards = 0;

	scheduler->host_count = scheduler->config.servers ? scheduler->config.servers : scheduler->worker_count;
	scheduler->host_capacity = scheduler->host_count;
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		struct ps_control_peer *host = host_at(scheduler, rank);

		host->host = (int)rank;
		host->lcores = scheduler->config.servers ? host->hello.lcores : 1;
		shards += host->lcores;
	}
	if (shards > PS_VIRTUAL_SHARDS)
		return til_fail(-EINVAL,
		                "the job would have %u shards and the limit is %u; use fewer servers or `lcores`",
		                shards, PS_VIRTUAL_SHARDS);
	struct ps_partition_map *map = scheduler->map = calloc(1, ps_map_bytes(shards));

	if (!map)
		return til_fail(-ENOMEM, "the scheduler ran out of memory");
	map->epoch = 1;
	for (uint32_t rank = 0; rank < scheduler->host_count; rank++)
		for (uint32_t lcore = 0; lcore < host_at(scheduler, rank)->lcores; lcore++)
			map->shards[map->count++] =
			        (struct ps_partition){.primary = {(uint16_t)rank, (uint16_t)lcore}, .primary_epoch = 1};
	return 0;
}

void ps_map_send(struct ps_scheduler *scheduler, struct ps_control_peer *peer)
{
	struct ps_bytes body = {0};
	struct ps_codec codec = {.out = &body};

	for (uint32_t rank = 0; rank < scheduler->host_count; rank++) {
		const struct ps_control_peer *owner = host_at(scheduler, rank);
		struct ps_host host = {.lcores = owner->lcores};

		memcpy(host.endpoint_address, owner->endpoint_address, sizeof(host.endpoint_address));
		memcpy(host.name, owner->name, sizeof(host.name));
		ps_code_host(&codec, &host);
	}
	ps_code_map(&codec, &scheduler->map, scheduler->host_count);
	ps_message_put_body(&peer->out, (struct ps_message){.type = PS_MAP, .rank = scheduler->host_count}, &body);
	peer->has_map = true;
}
