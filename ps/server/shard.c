#include "server/replica/replica.h"

#include <stdio.h>

#define DISCONNECT_GRACE_NS UINT64_C(2000000000)
/* With replicas the cause may be a failover, which the scheduler must first have had the time to decide on. */
#define FAILOVER_GRACE_NS UINT64_C(10000000000)

int ps_shard_create(const struct ps_shard_options *options, struct ps_shard **created)
{
	struct ps_shard *shard = calloc(1, sizeof(*shard));

	if (!shard)
		return til_fail(-ENOMEM, "out of memory for a shard");
	shard->options = *options;
	shard->timer_ns = TIL_NEVER;
	TAILQ_INIT(&shard->scheduled);
	TAILQ_INIT(&shard->closed);
	TAILQ_INIT(&shard->busy_tables);
	TAILQ_INIT(&shard->dropped_tables);
	shard->tables = calloc(PS_MAX_TABLES, sizeof(struct ps_table *));
	shard->peers = calloc(ps_shard_peer_count(shard) + 1, sizeof(*shard->peers));
	if (!shard->tables || !shard->peers || (options->role != PS_ONLY_COPY && ps_replica_create(shard))) {
		ps_shard_destroy(shard);
		return til_fail(-ENOMEM, "out of memory for a shard");
	}
	for (uint32_t rank = 0; rank < options->worker_count; rank++)
		shard->peers[rank].state = shard->peers[rank].initial_member = PS_PEER_PRESENT;
	*created = shard;
	return 0;
}

static void forget_disconnect(struct ps_shard *shard, struct ps_peer *peer)
{
	shard->disconnects -= peer->disconnect_report_ns != 0;
	free(peer->disconnect_why);
	peer->disconnect_why = NULL;
	peer->disconnect_report_ns = 0;
}

static void close_connections(struct ps_shard *shard, struct ps_peer *peer)
{
	forget_disconnect(shard, peer);
	for (int urgent = 0; urgent < 2; urgent++)
		if (peer->connections[urgent])
			ps_connection_close(peer->connections[urgent]);
}

static void destroy_closed_connections(struct ps_shard *shard)
{
	for (struct ps_connection *connection = TAILQ_FIRST(&shard->closed), *next; connection; connection = next) {
		next = TAILQ_NEXT(connection, link);
		ps_connection_destroy(connection);
	}
}

static void for_each_table(struct ps_shard *shard, void (*visit)(struct ps_table *table))
{
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			visit(shard->tables[id]);
	for (struct ps_table *table = TAILQ_FIRST(&shard->dropped_tables), *next; table; table = next) {
		next = TAILQ_NEXT(table, busy_link);
		visit(table);
	}
}

void ps_shard_close_connections(struct ps_shard *shard)
{
	for (uint32_t rank = 0; shard->peers && rank < ps_shard_peer_count(shard); rank++)
		close_connections(shard, &shard->peers[rank]);
}

void ps_shard_stop(struct ps_shard *shard)
{
	ps_shard_close_connections(shard);
	destroy_closed_connections(shard);
	assert(!shard->lent);
	if (shard->replica)
		ps_replica_stop(shard);
	ps_calls_detach(shard);
	for_each_table(shard, ps_table_stop_zero_copy);
}

void ps_shard_destroy(struct ps_shard *shard)
{
	ps_shard_stop(shard);
	if (shard->replica)
		ps_replica_destroy(shard);
	ps_collectives_destroy(shard);
	ps_mailbox_destroy(shard);
	ps_exchange_free_spares(shard);
	for_each_table(shard, ps_table_destroy);
	free((void *)shard->tables);
	free(shard->peers);
	free(shard->spare_bundle);
	free(shard);
}

void ps_shard_add_table(struct ps_shard *shard, struct ps_table *table)
{
	for (uint32_t rank = 0; rank < shard->options.worker_count; rank++)
		ps_table_add_worker(table, rank);
	if (shard->log)
		ps_store_note_touched(table->store, true);
	/* A backup's tables change only by the log, until it takes over. */
	for (uint32_t rank = 0; !ps_shard_is_backup(shard) && rank < shard->options.worker_count; rank++)
		if (shard->peers[rank].initial_member != PS_PEER_PRESENT)
			ps_table_remove_worker(table, rank);
	shard->tables[table->id] = table;
	if (table->id >= shard->table_limit)
		shard->table_limit = table->id + 1;
}

uint32_t ps_shard_table_limit(const struct ps_shard *shard)
{
	return shard->table_limit;
}

struct ps_table *ps_shard_table(const struct ps_shard *shard, uint32_t id)
{
	return id < PS_MAX_TABLES ? shard->tables[id] : NULL;
}

void ps_shard_worker_joined(struct ps_shard *shard, uint32_t rank, uint32_t incarnation)
{
	if (rank >= ps_shard_peer_count(shard))
		return;
	shard->peers[rank].state = PS_PEER_PRESENT;
	shard->peers[rank].incarnation = incarnation;
	shard->peers[rank].has_finished = false;
}

int ps_shard_find_finished(const struct ps_shard *shard)
{
	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++)
		if (shard->peers[rank].has_finished && shard->peers[rank].state == PS_PEER_PRESENT)
			return (int)rank;
	return -1;
}

void ps_shard_worker_gone(struct ps_shard *shard, uint32_t rank, bool died)
{
	struct ps_peer *peer = rank < ps_shard_peer_count(shard) ? &shard->peers[rank] : NULL;

	if (!peer || peer->state != PS_PEER_PRESENT)
		return;
	peer->state = died ? PS_PEER_DIED : PS_PEER_LEFT;
	close_connections(shard, peer);
	if (rank >= shard->options.worker_capacity)
		return;
	if (peer->initial_member == PS_PEER_PRESENT)
		peer->initial_member = peer->state;
	if (shard->replica)
		ps_progress_forget_worker(shard, rank);
	for (uint32_t id = 0; !ps_shard_is_backup(shard) && id < shard->table_limit; id++)
		if (shard->tables[id])
			ps_table_remove_worker(shard->tables[id], rank);
	ps_mailbox_worker_gone(shard);
}

int ps_shard_check_rounds(const struct ps_shard *shard)
{
	for (uint32_t id = 0; id < shard->table_limit; id++) {
		const struct ps_table *table = shard->tables[id];

		if (!table || table->missing < 0 || shard->peers[table->missing].initial_member != PS_PEER_DIED)
			continue;
		/* No round applies without the dead worker's push. If no shard has seen one, all are still at round 0.
		 */
		if (table->clocks[table->missing].pushes || table->updating)
			return til_fail(-EPIPE,
			                "sync table \"%s\" may hold part of a round, as worker %d has died; resume "
			                "from the previous checkpoint",
			                table->name, table->missing);
	}
	return 0;
}

const char *ps_shard_loss_reason(const struct ps_shard *shard, uint32_t rank)
{
	return shard->peers[rank].initial_member == PS_PEER_DIED ? "has died" : "has left the job";
}

void ps_shard_count_straggler(struct ps_shard *shard, uint32_t rank)
{
	til_counter_add(&shard->peers[rank].times_last, 1);
}

uint64_t ps_shard_times_last(const struct ps_shard *shard, uint32_t rank)
{
	return til_counter_read(&shard->peers[rank].times_last);
}

const char *ps_shard_name_ranks(const struct ps_shard *shard, bool (*is_late)(const void *context, uint32_t rank),
                                const void *context, char text[PS_RANKS_TEXT_MAX])
{
	enum {
		MAX_NAMED = 12
	};
	char list[PS_RANKS_TEXT_MAX] = "";
	unsigned count = 0;
	int length = 0;

	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++)
		if (is_late(context, rank) && count++ < MAX_NAMED)
			length += snprintf(list + length, sizeof(list) - (size_t)length, "%s%u", length ? ", " : "",
			                   rank);
	if (!count)
		return "values that are still on their way";
	if (count > MAX_NAMED)
		snprintf(text, PS_RANKS_TEXT_MAX, "workers %s and %u more", list, count - MAX_NAMED);
	else
		snprintf(text, PS_RANKS_TEXT_MAX, "worker%s %s", count > 1 ? "s" : "", list);
	return text;
}

/* Report a broken connection after a delay, since the worker or the scheduler can usually name the cause better. */
void ps_shard_note_disconnect(struct ps_shard *shard, uint32_t rank, const char *why)
{
	struct ps_peer *peer = &shard->peers[rank];

	if (peer->disconnect_report_ns || !shard->options.broken)
		return;
	peer->disconnect_report_ns = shard->now_ns + (shard->replica ? FAILOVER_GRACE_NS : DISCONNECT_GRACE_NS);
	peer->disconnect_why = strdup(why);
	shard->disconnects++;
	ps_shard_arm_timer(shard, peer->disconnect_report_ns);
}

static void report_disconnects(struct ps_shard *shard)
{
	for (uint32_t rank = 0; rank < shard->options.worker_capacity; rank++) {
		struct ps_peer *peer = &shard->peers[rank];

		if (shard->now_ns < peer->disconnect_report_ns) {
			ps_shard_arm_timer(shard, peer->disconnect_report_ns);
		} else if (peer->disconnect_report_ns) {
			shard->options.broken(shard->options.context, rank,
			                      peer->disconnect_why ? peer->disconnect_why : "it is closed");
			forget_disconnect(shard, peer);
		}
	}
}

static void on_timer(struct ps_shard *shard)
{
	shard->timer_ns = TIL_NEVER;
	ps_exchange_expire_deadlines(shard);
	if (shard->disconnects)
		report_disconnects(shard);
	/* Reporting visits every table and waiting request, so it must not run for each deadline. */
	if (shard->now_ns < shard->next_report_ns) {
		ps_shard_arm_timer(shard, shard->next_report_ns);
		return;
	}
	shard->next_report_ns = shard->now_ns + shard->options.slow_ns / 4;
	for_each_table(shard, ps_table_on_timer);
	ps_collectives_on_timer(shard);
}

void ps_shard_schedule_table(struct ps_table *table)
{
	if (!table->is_busy)
		TAILQ_INSERT_TAIL(&table->shard->busy_tables, table, busy_link);
	table->is_busy = true;
}

static unsigned advance_busy_table(struct ps_shard *shard)
{
	struct ps_table *table = TAILQ_FIRST(&shard->busy_tables);
	bool is_copying = !TAILQ_EMPTY(&table->copying), is_deleting = !TAILQ_EMPTY(&table->deleting);

	if (shard->log && ps_primary_is_full(shard))
		return 0;
	if (shard->log)
		ps_log_table_later(table);
	TAILQ_REMOVE(&shard->busy_tables, table, busy_link);
	table->is_busy = false;
	if (is_copying)
		ps_observer_copy_rows(table);
	else if (is_deleting)
		ps_row_set_delete_slice(table);
	if (is_copying || is_deleting || (table->rows.closing && ps_rows_close_round(table)) ||
	    (table->zero_copy.fanout && ps_zero_copy_apply_staged(table)))
		ps_shard_schedule_table(table);
	return 1;
}

static unsigned transmit_scheduled(struct ps_shard *shard)
{
	TAILQ_HEAD(, ps_connection) due = TAILQ_HEAD_INITIALIZER(due);
	struct ps_connection *connection;
	unsigned work = 0;

	TAILQ_CONCAT(&due, &shard->scheduled, link);
	while ((connection = TAILQ_FIRST(&due))) {
		TAILQ_REMOVE(&due, connection, link);
		connection->scheduled = false;
		work += ps_connection_transmit(connection);
	}
	return work;
}

unsigned ps_shard_work(struct ps_shard *shard, uint64_t now_ns)
{
	unsigned work = 0;

	shard->now_ns = now_ns;
	if (now_ns >= shard->timer_ns)
		on_timer(shard);
	if (!TAILQ_EMPTY(&shard->busy_tables))
		work += advance_busy_table(shard);
	if (shard->replica)
		work += ps_replica_work(shard);
	if (!TAILQ_EMPTY(&shard->scheduled))
		work += transmit_scheduled(shard);
	if (!TAILQ_EMPTY(&shard->closed))
		destroy_closed_connections(shard);
	return work;
}

uint64_t ps_shard_next_deadline(const struct ps_shard *shard)
{
	return shard->replica ? til_min(shard->timer_ns, ps_replica_next_deadline(shard)) : shard->timer_ns;
}

bool ps_shard_is_sending(const struct ps_shard *shard)
{
	return shard->lent || !TAILQ_EMPTY(&shard->scheduled);
}

bool ps_shard_has_answers(const struct ps_shard *shard)
{
	return !TAILQ_EMPTY(&shard->scheduled);
}
