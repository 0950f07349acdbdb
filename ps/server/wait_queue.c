/* Requests that wait for other workers. */
#include "server/state.h"

void ps_exchange_wait(struct ps_exchange *exchange, struct ps_exchange_list *list)
{
	struct ps_shard *shard = exchange->connection->shard;

	assert(!exchange->wait.queue);
	exchange->wait.queue = list;
	exchange->wait.since_ns = 0;
	TAILQ_INSERT_TAIL(list, exchange, wait.link);
	ps_shard_arm_timer(shard, shard->now_ns + shard->options.slow_ns / 4);
}

void ps_exchange_fail_all(struct ps_exchange_list *list, int error, const char *text)
{
	while (!TAILQ_EMPTY(list))
		ps_exchange_fail(TAILQ_FIRST(list), error, "%s", text);
}

void ps_exchange_report_slow(struct ps_shard *shard, struct ps_exchange_list *list, const char *text)
{
	struct ps_exchange *exchange;

	TAILQ_FOREACH (exchange, list, wait.link) {
		struct ps_outbox *outbox = &exchange->connection->outbox;
		uint32_t bytes = (uint32_t)strnlen(text, PS_INLINE_MAX - sizeof(struct ps_header));
		struct ps_header header = {PS_MAGIC, PS_OP_WAITING, .request = exchange->header.request,
		                           .bytes = bytes};

		/* The wait is timed from the first check, so that starting to wait needs no clock read. */
		if (!exchange->wait.since_ns)
			exchange->wait.since_ns = shard->now_ns;
		ps_shard_arm_timer(shard, shard->now_ns + shard->options.slow_ns / 4);
		if (shard->now_ns - exchange->wait.since_ns < shard->options.slow_ns / 4 * 3 ||
		    !ps_outbox_has_credit(outbox))
			continue;
		exchange->wait.since_ns = shard->now_ns;
		ps_outbox_send(outbox, &header, sizeof(header), text, bytes, true, NULL);
	}
}
