/*
 * Applying each byte of a request once, however often it is sent.
 *
 * After a failover a worker sends every unanswered request again, whole and with the same serial number. The bytes that
 * were applied are skipped. That also makes a push-pull in place safe: an answer overwrites only bytes whose effect
 * the backup has confirmed.
 */
#include "server/replica/replica.h"

static bool is_on_table(const struct ps_header *header)
{
	return header->op != PS_OP_COLLECTIVE && !(header->flags & PS_FLAG_PARTS);
}

/* NULL if it names none. */
static struct ps_table *table_of(const struct ps_exchange *exchange)
{
	return is_on_table(&exchange->header) ? ps_shard_table(exchange->connection->shard, exchange->header.target)
	                                      : NULL;
}

static bool carries_values(const struct ps_header *header)
{
	return (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS) && header->flags & (PS_FLAG_PUSH | PS_FLAG_SET);
}

/* The sums of an open round are not logged, so every worker sends its push again from where the round had closed. */
static bool is_round_push(const struct ps_header *header, const struct ps_table *table)
{
	return carries_values(header) && !(header->flags & PS_FLAG_SET) && table &&
	       table->options.consistency == TIL_PS_SYNC;
}

static bool is_applied_as_it_arrives(const struct ps_header *header, const struct ps_table *table)
{
	return carries_values(header) && !is_round_push(header, table);
}

static void pause_if_full(struct ps_connection *connection)
{
	if (connection->shard->log && ps_primary_holds_back(connection))
		ps_connection_pause(connection);
}

void ps_resume_receive(struct ps_exchange *exchange, const uint8_t *data, size_t bytes)
{
	const struct ps_header *header = &exchange->header;
	struct ps_connection *connection = exchange->connection;
	struct ps_table *table = table_of(exchange);
	uint64_t begin = exchange->body.received, end = begin + bytes;
	uint64_t skipped = til_min(til_max(exchange->skipped, begin), end) - begin;
	bool as_it_arrives = is_applied_as_it_arrives(header, table);

	exchange->body.received += skipped;
	if (exchange->body.on_data && skipped < bytes)
		exchange->body.on_data(exchange, data + skipped, bytes - skipped);
	exchange->body.received = begin;
	if (as_it_arrives && skipped < bytes)
		ps_progress_edit(exchange)->applied = end - connection->carried;
	/* The caller runs on_end next, which completes these operations in this same transaction. */
	if (end == header->bytes &&
	    (as_it_arrives || header->op == PS_OP_RATE || header->op == PS_OP_IMPORT || header->op == PS_OP_PUT))
		ps_progress_edit(exchange)->flags |= PS_PROGRESS_APPLIED;
	if (table && connection->shard->log)
		ps_log_table_later(table);
	pause_if_full(connection);
}

static void answer_again(struct ps_exchange *exchange)
{
	/* The answer to a tensor that was sent is a message of empty parts. */
	exchange->reply.in_parts = exchange->header.op == PS_OP_PUT;
	memset(exchange->sources, 0, sizeof(exchange->sources));
	if (exchange->header.op == PS_OP_DENSE && exchange->header.flags & PS_FLAG_PULL)
		ps_dense_begin_answer(exchange);
	else
		exchange->body.on_end = ps_exchange_finish;
}

static void fail_again(struct ps_exchange *exchange, const struct ps_progress *progress)
{
	int error = til_fail(-progress->record.status, "%s", progress->error_text ? progress->error_text : "");

	exchange->table = table_of(exchange);
	/* A refused push still counts, once all of it has come. */
	if (exchange->table && is_applied_as_it_arrives(&exchange->header, exchange->table) &&
	    !(progress->record.flags & PS_PROGRESS_APPLIED))
		ps_table_fail_change(exchange, error);
	else
		ps_exchange_fail(exchange, error, "%s", til_last_error());
}

/* Returns whether the operation has more to do, as that of a new request always has. */
static bool resume(struct ps_exchange *exchange, const struct ps_progress *progress, const uint8_t *extension)
{
	const struct ps_progress_record *record = &progress->record;

	if (record->flags & PS_PROGRESS_NAMES_ROUND) {
		exchange->header.flags |= PS_FLAG_ROUND;
		exchange->header.round = record->number;
	}
	if (record->status)
		fail_again(exchange, progress);
	else if (progress->kept && exchange->header.op == PS_OP_COLLECTIVE)
		ps_collective_answer_again(exchange, extension, progress->kept);
	else if (progress->kept && exchange->header.op == PS_OP_TAKE)
		ps_mailbox_answer(exchange, record->number, progress->kept);
	else if (record->flags & PS_PROGRESS_APPLIED)
		answer_again(exchange);
	else
		return true;
	return false;
}

static bool only_reads(const struct ps_header *header)
{
	if (header->op == PS_OP_DENSE || header->op == PS_OP_ROWS)
		return !carries_values(header);
	return header->op == PS_OP_READ || header->op == PS_OP_COUNT || header->op == PS_OP_LIST;
}

/* Returns whether the round that the push names is still open. */
static bool rejoin_round(struct ps_exchange *exchange, const struct ps_table *table)
{
	if (table->clocks[exchange->connection->rank].is_member && exchange->header.round + 1 == table->slowest) {
		/* A worker that hung up before the round closed has no error in its progress. */
		if (table->round_status)
			ps_exchange_fail(exchange, -table->round_status,
			                 "round %u of table \"%s\" made only some of its rows; raise its memory_limit, "
			                 "or add servers or memory",
			                 table->slowest, table->name);
		else
			answer_again(exchange);
		return false;
	}
	/* Without a failover this is 0, as no element is finished before every push has begun. */
	exchange->skipped = table->round.finished << table->shift;
	return true;
}

bool ps_resume_begin(struct ps_exchange *exchange, const void *serial_extension, const uint8_t *extension)
{
	const struct ps_header *header = &exchange->header;
	struct ps_connection *connection = exchange->connection;
	const struct ps_table *table = table_of(exchange);
	uint64_t serial;

	memcpy(&serial, serial_extension, sizeof(serial));
	connection->is_used = true;
	/* A pull may make rows, which are logged. */
	if (header->op == PS_OP_ROWS && !connection->is_reader)
		pause_if_full(connection);
	if (connection->is_reader || only_reads(header))
		return true;
	exchange->table = NULL;
	exchange->work = NULL;
	connection->carried = 0;
	if (header->op == PS_OP_LEAVE) {
		connection->peer->has_finished = true;
		exchange->body.on_end = ps_exchange_recycle;
		return false;
	}

	struct ps_progress *progress = ps_progress_find(connection, header->request, serial);

	if (!progress) {
		ps_exchange_fail(exchange, -ECONNABORTED, "the server has no memory for the progress of a request");
		return false;
	}
	exchange->body.progress = progress;
	exchange->skipped = 0;
	if (!resume(exchange, progress, extension))
		return false;
	if (is_round_push(header, table))
		return rejoin_round(exchange, table);
	if (carries_values(header))
		exchange->skipped = progress->record.applied;
	if (!table || !table->options.length || !ps_updates_whole_rows(&table->options) ||
	    header->flags & PS_FLAG_SET || exchange->skipped % table->row_bytes == 0)
		return true;
	ps_exchange_fail(exchange, -EPROTO, "worker %u gave two requests one serial number", connection->rank);
	return false;
}
