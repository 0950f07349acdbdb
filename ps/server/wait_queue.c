/* Requests that wait for other workers. */
#include "server/state.h"

#include "protocol/nanoseconds.h"

void ps_exchange_wait(struct ps_exchange *exchange, struct ps_exchange_list *list)
{
	struct ps_shard *shard = exchange->connection->shard;

	assert(!exchange->wait.queue);
	exchange->wait.queue = list;
	exchange->wait.since_ns = 0;
	TAILQ_INSERT_TAIL(list, exchange, wait.link);
	ps_shard_arm_timer(shard, shard->now_ns + shard->options.slow_ns / 4);
}

void ps_exchange_leave_queue(struct ps_exchange *exchange)
{
	TAILQ_REMOVE(exchange->wait.queue, exchange, wait.link);
	exchange->wait.queue = NULL;
	if (exchange->wait.by_round.link)
		ps_heap_remove(&exchange->wait.by_round);
	if (exchange->wait.by_deadline.link)
		ps_heap_remove(&exchange->wait.by_deadline);
}

/* The shard's time is that of its last pass, perhaps long ago. So the next pass adds the timeout to its own time. */
void ps_exchange_set_deadline(struct ps_exchange *exchange, uint64_t timeout_ns,
                              void (*on_deadline)(struct ps_exchange *exchange))
{
	struct ps_shard *shard = exchange->connection->shard;

	assert(exchange->wait.queue);
	exchange->wait.timeout_ns = til_min(timeout_ns, PS_MAX_WAIT_NS);
	exchange->wait.on_deadline = on_deadline;
	ps_heap_insert(&shard->deadlines, &exchange->wait.by_deadline, shard->awake_ns);
	ps_shard_arm_timer(shard, shard->now_ns);
}

void ps_exchange_expire_deadlines(struct ps_shard *shard)
{
	shard->awake_ns +=
	        shard->now_ns - shard->awake_updated_ns - ps_suspended_ns(shard->awake_updated_ns, shard->now_ns);
	shard->awake_updated_ns = shard->now_ns;
	while (shard->deadlines && shard->deadlines->key <= shard->awake_ns) {
		struct ps_exchange *exchange = PS_OWNER_OF(shard->deadlines, struct ps_exchange, wait.by_deadline);
		struct ps_wait_entry *wait = &exchange->wait;

		ps_heap_remove(&wait->by_deadline);
		if (wait->timeout_ns) {
			ps_heap_insert(&shard->deadlines, &wait->by_deadline, shard->awake_ns + wait->timeout_ns);
			wait->timeout_ns = 0;
		} else {
			ps_exchange_leave_queue(exchange);
			wait->on_deadline(exchange);
		}
	}
	if (shard->deadlines)
		ps_shard_arm_timer(shard,
		                   shard->now_ns + til_min(shard->deadlines->key - shard->awake_ns, PS_CLOCK_CHECK_NS));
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
