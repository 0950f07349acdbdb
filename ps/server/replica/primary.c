/* The primary's logs, one to its backup and during a move one to that backup's successor: their life, and each pass. */
#include "server/replica/replica.h"

/* The log of the newest copy, which replica->stage describes. */
static struct ps_log *newest_log(const struct ps_shard *shard)
{
	return shard->replica->successor ? shard->replica->successor : shard->log;
}

/* Run @write, whose records are for the newest copy alone. */
static void log_to_newest(struct ps_shard *shard, void (*write)(struct ps_shard *shard))
{
	struct ps_log *log = shard->log;

	shard->log = newest_log(shard);
	write(shard);
	shard->log = log;
}

/* End the transaction. Unless it is NULL, @then adds what is for the newest copy alone, after all the changes. */
static void commit(struct ps_shard *shard, void (*then)(struct ps_shard *shard))
{
	struct ps_log *successor = shard->replica->successor;

	ps_log_begin(shard->log);
	ps_log_tables_now(shard);
	ps_progress_log_changed(shard);
	if (successor)
		ps_log_append_open(successor, shard->log);
	if (then)
		log_to_newest(shard, then);
	ps_log_commit(shard->log, shard->now_ns);
	if (successor)
		ps_log_commit(successor, shard->now_ns);
}

static void publish_lag(struct ps_shard *shard)
{
	struct ps_replica_stats *stats = &shard->replica->stats;
	uint64_t bytes = shard->log ? ps_log_unconfirmed_bytes(shard->log) : 0;
	uint64_t since_ns = shard->log ? ps_log_oldest_ns(shard->log) : 0;

	atomic_store_explicit(&stats->lag_bytes, bytes, memory_order_relaxed);
	atomic_store_explicit(&stats->lag_since_ns, since_ns, memory_order_relaxed);
}

/* Starting and stopping */

static void stop_successor(struct ps_replica *replica)
{
	if (!replica->successor)
		return;
	ps_log_destroy(replica->successor);
	replica->successor = NULL;
	replica->stage = PS_LOG_CAUGHT_UP;
}

void ps_primary_stop_logs(struct ps_shard *shard)
{
	if (!shard->log)
		return;
	stop_successor(shard->replica);
	/* A broken log takes no records, so this only forgets what was to be logged. */
	ps_log_break(shard->log, "");
	commit(shard, NULL);
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			ps_store_note_touched(shard->tables[id]->store, false);
	ps_log_destroy(shard->log);
	shard->log = NULL;
	shard->withholds = false;
	shard->replica->last_commit = 0;
	ps_withheld_release(shard);
	publish_lag(shard);
}

static int create_log(const struct ps_shard *shard, uint32_t epoch, struct ps_log **log)
{
	struct ps_hello hello = {PS_MAGIC, PS_PROTOCOL_VERSION, .is_log = true, .shard = shard->options.index,
	                         .epoch = epoch};

	memcpy(hello.token, shard->options.token, sizeof(hello.token));
	*log = ps_log_create(&hello);
	return *log ? 0 : til_fail(-ENOMEM, "out of memory for the log of shard %u", shard->options.index);
}

static int start_log(struct ps_shard *shard, const struct ps_partition *partition)
{
	if (create_log(shard, partition->backup_epoch, &shard->log))
		return -ENOMEM;
	/* A backup is current from the start if the job has just begun, or if it has just handed over. */
	shard->withholds = partition->backup_state == PS_BACKUP_CURRENT;
	shard->replica->stage = shard->withholds ? PS_LOG_CAUGHT_UP : PS_LOG_COPYING;
	(shard->withholds ? ps_copy_state : ps_copy_begin)(shard);
	return 0;
}

static int start_successor(struct ps_shard *shard, uint32_t epoch)
{
	struct ps_replica *replica = shard->replica;

	/* The changes so far are part of the copy, and must not reach the successor twice. */
	commit(shard, NULL);
	if (create_log(shard, epoch, &replica->successor))
		return -ENOMEM;
	replica->successor->commits = replica->successor->confirmed = shard->log->commits;
	replica->stage = PS_LOG_COPYING;
	commit(shard, ps_copy_begin);
	return 0;
}

static void replace_backup(struct ps_shard *shard)
{
	commit(shard, NULL);
	ps_log_destroy(shard->log);
	shard->log = shard->replica->successor;
	shard->replica->successor = NULL;
}

static bool is_log_to(const struct ps_log *log, uint32_t epoch, enum ps_backup_state state)
{
	return log && log->hello.epoch == epoch && state >= PS_BACKUP_COPYING;
}

int ps_primary_update_logs(struct ps_shard *shard, const struct ps_partition *partition,
                           const struct ps_shard_address *backup, const struct ps_shard_address *successor)
{
	struct ps_replica *replica = shard->replica;
	int status = 0;

	if (is_log_to(replica->successor, partition->backup_epoch, partition->backup_state))
		replace_backup(shard);
	if (!is_log_to(replica->successor, partition->successor_epoch, partition->successor_state))
		stop_successor(replica);
	if (!is_log_to(shard->log, partition->backup_epoch, partition->backup_state))
		ps_primary_stop_logs(shard);
	if (!shard->log && partition->backup_state >= PS_BACKUP_COPYING)
		status = start_log(shard, partition);
	if (shard->withholds && !replica->successor && partition->successor_state == PS_BACKUP_COPYING)
		status = start_successor(shard, partition->successor_epoch);
	if (shard->log && backup->transport)
		shard->log->backup = *backup;
	if (replica->successor && successor->transport)
		replica->successor->backup = *successor;
	return status;
}

/* What has been confirmed */

/* The successor, once the scheduler may make it the backup. */
static const struct ps_log *awaited_successor(const struct ps_shard *shard)
{
	return shard->replica->stage == PS_LOG_COPYING ? NULL : shard->replica->successor;
}

struct ps_confirmation ps_primary_confirmed(const struct ps_shard *shard)
{
	const struct ps_log *log = shard->log, *successor = awaited_successor(shard);

	if (successor && successor->confirmed <= log->confirmed)
		log = successor;
	return (struct ps_confirmation){log->confirmed, log->confirmed_ns};
}

/* A broken log takes no more, so it does not count. */
static uint64_t backlog_of(const struct ps_log *log)
{
	return log && !log->is_broken ? ps_log_unconfirmed_bytes(log) : 0;
}

static uint64_t backlog(const struct ps_shard *shard)
{
	return til_max(backlog_of(shard->log), backlog_of(shard->replica->successor));
}

bool ps_primary_is_full(const struct ps_shard *shard)
{
	return backlog(shard) >= PS_LOG_FULL_BYTES;
}

bool ps_primary_holds_back(const struct ps_connection *connection)
{
	const struct ps_shard *shard = connection->shard;
	const struct ps_log *log = newest_log(shard);
	unsigned divisor = connection->is_paused ? 2 : 1;

	if (backlog(shard) >= PS_LOG_FULL_BYTES / divisor)
		return true;
	return shard->replica->stage == PS_LOG_COPYING && !connection->urgent && ps_log_is_connected(log) &&
	       backlog_of(log) >= PS_LOG_COPYING_BYTES / divisor;
}

bool ps_primary_is_settled(const struct ps_shard *shard)
{
	return !shard->log->is_broken && !shard->log->open && ps_primary_confirmed(shard).number == shard->log->commits;
}

/* Each pass */

static void report(const struct ps_shard *shard, uint32_t epoch, enum ps_shard_report what, const char *why)
{
	shard->options.report(shard->options.context, shard->options.index, epoch, what, why);
}

/* Answers start to wait before the scheduler hears that the copy may take over, so it then has all that was answered.
 */
static unsigned fill_newest(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	const struct ps_log *log = newest_log(shard);

	if (replica->stage == PS_LOG_FINISHING && log->confirmed >= replica->copy.last_commit) {
		replica->stage = PS_LOG_CAUGHT_UP;
		report(shard, log->hello.epoch, PS_BACKUP_CAUGHT_UP, "");
	} else if (replica->stage == PS_LOG_COPYING && !log->is_broken && ps_copy_is_done(shard) &&
	           log->confirmed >= replica->copy.last_commit) {
		replica->stage = PS_LOG_FINISHING;
		replica->copy.last_commit = ps_log_begin(shard->log);
		shard->withholds = true;
	} else if (replica->stage == PS_LOG_COPYING && !ps_copy_is_done(shard) && ps_copy_may_advance(shard, log)) {
		commit(shard, ps_copy_advance);
		return 1;
	}
	return 0;
}

static unsigned transmit(struct ps_shard *shard, struct ps_log *log)
{
	unsigned work = ps_log_transmit(log, shard->now_ns);

	/* A backup may hear before its primary that its successor has replaced it. That one still needs the records. */
	if (log->is_closed && log == newest_log(shard))
		ps_log_break(log, "");
	if (ps_log_must_report(log, shard->now_ns))
		report(shard, log->hello.epoch, PS_BACKUP_UNREACHABLE, log->redial.why);
	return work;
}

static uint64_t probe_ns(const struct ps_shard *shard)
{
	const struct ps_log *log = shard->log;

	return ps_log_is_connected(log) && !ps_log_unconfirmed_bytes(log) ? log->confirmed_ns + PS_PROBE_NS : TIL_NEVER;
}

unsigned ps_primary_work(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	unsigned work = ps_withheld_release(shard);

	if (replica->stage != PS_LOG_CAUGHT_UP)
		work += fill_newest(shard);
	/* Rows that are only noted do not count against the log's bound, and would make one huge transaction later. */
	if (shard->log->unsent)
		ps_log_tables_now(shard);
	if (ps_log_should_commit(shard->log) || shard->now_ns >= probe_ns(shard))
		commit(shard, NULL);
	work += transmit(shard, shard->log);
	if (replica->successor)
		work += transmit(shard, replica->successor);
	if (replica->last_commit && shard->log->confirmed >= replica->last_commit) {
		replica->last_commit = 0;
		report(shard, shard->options.epoch, PS_PRIMARY_HANDED_OVER, "");
	}
	publish_lag(shard);
	return work;
}

uint64_t ps_primary_next_deadline(const struct ps_shard *shard)
{
	return til_min(probe_ns(shard),
	               til_min(ps_log_next_deadline(shard->log), ps_log_next_deadline(newest_log(shard))));
}
