/* What a shard lets its workers have in flight. */
#include "requests.h"

#include "transport/outbox.h"
#include <stdlib.h>

enum {
	RING_DEPTH = 1024,
	LENGTH = 1 << 18
};

/* Plain RC has no congestion window, as on an RDMA NIC. @return The frames that reach a shard which has stopped. */
static uint64_t frames_for_a_stopped_shard(uint32_t workers, uint32_t mtu)
{
	struct sim_job *job = sim_job_create(&(struct sim_job_options){.workers = workers,
	                                                               .servers = 1,
	                                                               .ring_depth = RING_DEPTH,
	                                                               .server_node.stack.plain_rc = true,
	                                                               .sim.port.mtu = mtu});
	struct til_ps_table_options options = {.length = LENGTH, .consistency = TIL_PS_ASYNC};
	struct til_ps_table *bulk[16], *urgent[16];
	struct til_ps_request *requests[32];
	float *values = calloc(LENGTH, sizeof(float));
	uint64_t frames = 0;

	sim_job_open_table(job, &options, bulk);
	sim_job_open_table(job, &options, urgent);
	sim_run_for(job->sim, SIM_MS);
	sim_freeze(job->servers[0]->node, 2 * SIM_MS);
	for (uint32_t rank = 0; rank < workers; rank++) {
		frames -= sim_port_stats(job->workers[rank]->node, 0)->tx_frames;
		requests[rank] = start_dense(bulk[rank], TIL_PS_PUSH, values, NULL, NULL);
		requests[workers + rank] =
		        start_dense(urgent[rank], TIL_PS_PUSH, values, NULL, &(struct til_ps_how){.priority = 1});
	}
	sim_run_for(job->sim, SIM_MS);
	for (uint32_t rank = 0; rank < workers; rank++)
		frames += sim_port_stats(job->workers[rank]->node, 0)->tx_frames;
	for (uint32_t index = 0; index < 2 * workers; index++)
		expect_success(job, requests[index]);
	sim_job_destroy(job);
	free(values);
	return frames;
}

Test(credits, all_that_workers_may_send_fits_the_ring_at_their_path_mtu_and_uses_much_of_it)
{
	static const uint32_t cases[][2] = {{2, 1500}, {8, 1500}, {8, 2200}, {8, 4200}, {16, 4200}};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		uint64_t frames = frames_for_a_stopped_shard(cases[i][0], cases[i][1]);

		cr_expect(frames <= RING_DEPTH && frames > RING_DEPTH / 2, "%u workers at MTU %u sent %u frames",
		          cases[i][0], cases[i][1], (unsigned)frames);
	}
}

Test(credits, few_workers_get_the_most_and_a_crowd_the_least)
{
	cr_expect_eq(ps_ring_credits(RING_DEPTH, 4, 4096, false), PS_MAX_CREDITS);
	cr_expect_eq(ps_ring_credits(RING_DEPTH, 8, 4096, false), 68);
	cr_expect_eq(ps_ring_credits(RING_DEPTH, 8, 1024, false), 15);
	cr_expect_eq(ps_ring_credits(RING_DEPTH, 1000, 256, true), PS_MIN_CREDITS);
}
