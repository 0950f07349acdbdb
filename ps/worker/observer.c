/*
 * Making every shard answer a pull of a sync table from the same round, for a worker that takes no part in the rounds.
 *
 * Each shard answers such a pull from its latest round, and names it (see ps/server/observer.c). If the rounds differ,
 * the pull is repeated, asking for a round that no shard should have passed when the request reaches it. In case
 * training stops before that round, each shard waits for it only for a limited time. Both the lead and that time grow
 * with every attempt, so the pull ends however fast or slow the rounds are.
 */
#include "worker/state.h"

/* The shortest time for which a shard is asked to wait for a round. */
#define MIN_WAIT_NS UINT64_C(1000000)

void ps_observer_note_round(struct til_ps_request *request, uint32_t round)
{
	struct ps_pull_rounds *rounds = &request->rounds;

	if (!rounds->has_reply || (int32_t)(round - rounds->lowest) < 0)
		rounds->lowest = round;
	if (!rounds->has_reply || (int32_t)(round - rounds->highest) > 0)
		rounds->highest = round;
	rounds->has_reply = true;
}

void ps_observer_ask_for_round(struct ps_subrequest *sub)
{
	const struct til_ps_request *request = sub->request;

	if (ps_is_on_sync_table(request) && !request->changes_table && request->rounds.wait_log2_ns) {
		sub->header.round = request->rounds.wanted;
		sub->header.wait_log2_ns = request->rounds.wait_log2_ns;
	}
}

bool ps_observer_must_repeat(struct til_ps_request *request)
{
	struct ps_pull_rounds *rounds = &request->rounds;
	uint64_t elapsed_ns = request->started_ns ? request->worker->now_ns - request->started_ns : 0;

	if (request->status || !rounds->has_reply || rounds->lowest == rounds->highest)
		return false;
	if (!rounds->wait_log2_ns)
		rounds->first = rounds->lowest;
	/* Lead by as many rounds as the pull has seen pass, and allow two to four times as long as those took. */
	rounds->wanted = rounds->highest + (rounds->highest - rounds->first);
	rounds->wait_log2_ns = (uint8_t)(65 - __builtin_clzll(elapsed_ns | MIN_WAIT_NS / 2));
	rounds->has_reply = false;
	return true;
}
