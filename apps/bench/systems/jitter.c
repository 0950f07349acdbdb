/* A baseline that sends nothing: each request completes at once, so its latency is the machine's scheduling jitter. */
#include "systems/peer.h"
#include "systems/systems.h"

#include <string.h>

static void occupy_other_core(void)
{
	for (;;)
		til_clock_ns();
}

static void answer(struct request *request)
{
	struct piece piece = {request->operation, true, request->table, node.tables[request->table].length};
	struct iovec reply = piece_apply(&piece, request->values);

	memcpy(request->result, reply.iov_base, reply.iov_len);
	request_set_done(request, true);
}

static void poll_nothing(uint64_t until_ns)
{
	(void)until_ns;
}

const struct system jitter_system = {
        "jitter", .serve = occupy_other_core, .connect = peer_create_tables, .start = answer, .poll = poll_nothing,
};
