/* A copy's role: following the partition map, taking over as the primary, and the log's part of each pass. */
#include "server/replica/replica.h"

int ps_replica_create(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica = calloc(1, sizeof(*replica));

	if (!replica)
		return -ENOMEM;
	replica->is_backup = shard->options.role == PS_BACKUP;
	TAILQ_INIT(&replica->awaiting_commit);
	TAILQ_INIT(&replica->awaiting_clock);
	replica->progress = calloc(shard->options.worker_capacity + 1, sizeof(*replica->progress));
	return replica->progress ? 0 : -ENOMEM;
}

static void publish_lag(struct ps_shard *shard)
{
	struct ps_replica_stats *stats = &shard->replica->stats;
	uint64_t bytes = shard->log ? ps_log_unconfirmed_bytes(shard->log) : 0;
	uint64_t since_ns = shard->log ? ps_log_oldest_ns(shard->log) : 0;

	atomic_store_explicit(&stats->lag_bytes, bytes, memory_order_relaxed);
	atomic_store_explicit(&stats->lag_since_ns, since_ns, memory_order_relaxed);
}

static void stop_log(struct ps_shard *shard)
{
	if (!shard->log)
		return;
	/* A broken log takes no records, so these two only forget what was to be logged. */
	ps_log_break(shard->log, "");
	ps_log_tables_now(shard);
	ps_progress_log_changed(shard);
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			ps_store_note_touched(shard->tables[id]->store, false);
	ps_log_destroy(shard->log);
	shard->log = NULL;
	shard->withholds = false;
	ps_withheld_release(shard);
	publish_lag(shard);
}

void ps_replica_stop(struct ps_shard *shard)
{
	stop_log(shard);
	ps_backup_stop(shard);
}

void ps_replica_destroy(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;

	for (uint32_t rank = 0; replica->progress && rank < shard->options.worker_capacity; rank++)
		ps_progress_forget_worker(shard, rank);
	ps_buffer_free(&replica->unlogged_tables);
	free(replica->progress);
	free(replica);
}

static int start_log(struct ps_shard *shard, const struct ps_partition *partition)
{
	struct ps_hello hello = {PS_MAGIC, PS_PROTOCOL_VERSION, .is_log = true, .shard = shard->options.index,
	                         .epoch = partition->backup_epoch};

	memcpy(hello.token, shard->options.token, sizeof(hello.token));
	shard->log = ps_log_create(&hello);
	if (!shard->log)
		return til_fail(-ENOMEM, "out of memory for the log of shard %u", shard->options.index);
	/* Only a job's first backups are current without a copy: they start out as empty as their primaries. */
	shard->withholds = partition->backup_state == PS_BACKUP_CURRENT;
	shard->replica->stage = shard->withholds ? PS_LOG_CAUGHT_UP : PS_LOG_COPYING;
	ps_copy_begin(shard);
	return 0;
}

static int take_over(struct ps_shard *shard, uint32_t epoch)
{
	struct ps_replica *replica = shard->replica;

	if (replica->receiver.has_failed)
		return til_fail(-EIO, "shard %u has lost its primary, and its backup could not apply the log",
		                shard->options.index);
	ps_backup_stop(shard);
	replica->is_backup = false;
	replica->serves_at_ns = TIL_NEVER;
	shard->options.epoch = epoch;
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			ps_table_take_over(shard->tables[id]);
	return 0;
}

int ps_shard_lead(struct ps_shard *shard, const struct ps_partition *partition, const struct ps_shard_address *backup)
{
	bool logs = partition->backup_state >= PS_BACKUP_COPYING;
	int status = shard->replica->is_backup ? take_over(shard, partition->primary_epoch) : 0;

	if (shard->log && (!logs || shard->log->hello.epoch != partition->backup_epoch))
		stop_log(shard);
	if (!status && logs && !shard->log)
		status = start_log(shard, partition);
	if (shard->log && backup)
		shard->log->backup = *backup;
	return status;
}

bool ps_shard_is_backup(const struct ps_shard *shard)
{
	return shard->replica && shard->replica->is_backup;
}

const struct ps_replica_stats *ps_shard_replica_stats(const struct ps_shard *shard)
{
	return &shard->replica->stats;
}

int ps_replica_validate(const struct ps_shard *shard, const struct ps_hello *hello)
{
	const struct ps_replica *replica = shard->replica;

	if (hello->epoch != shard->options.epoch || hello->is_log != replica->is_backup)
		return til_fail(-ESTALE, "it has shard %u as its %s since epoch %u, not %u", shard->options.index,
		                replica->is_backup ? "backup" : "primary", shard->options.epoch, hello->epoch);
	if (replica->serves_at_ns)
		return til_fail(-EAGAIN, "it waits for the lease of the shard's last primary to end");
	if (hello->is_log && (replica->receiver.has_begun || replica->receiver.replaced))
		return til_fail(-EBUSY, "the backup of shard %u already has a log", shard->options.index);
	return 0;
}

static void report(const struct ps_shard *shard, enum ps_shard_report what, const char *why)
{
	shard->options.report(shard->options.context, shard->options.index, shard->log->hello.epoch, what, why);
}

/* Answers start to wait before the scheduler hears that the backup may take over, so it then has all that was answered.
 */
static unsigned fill_backup(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;

	if (replica->stage == PS_LOG_COPYING && !ps_copy_is_done(shard))
		return ps_copy_advance(shard);
	if (replica->stage == PS_LOG_COPYING) {
		replica->stage = PS_LOG_FINISHING;
		replica->copy.last_commit = ps_log_begin(shard->log);
		shard->withholds = true;
	} else if (shard->log->confirmed >= replica->copy.last_commit) {
		replica->stage = PS_LOG_CAUGHT_UP;
		report(shard, PS_BACKUP_CAUGHT_UP, "");
	}
	return 0;
}

static unsigned run_log(struct ps_shard *shard)
{
	struct ps_log *log = shard->log;
	unsigned work = ps_withheld_release(shard);

	if (shard->replica->stage != PS_LOG_CAUGHT_UP && !log->is_broken)
		work += fill_backup(shard);
	if (ps_log_should_commit(log)) {
		ps_log_tables_now(shard);
		ps_progress_log_changed(shard);
		ps_log_commit(log, shard->now_ns);
	}
	work += ps_log_transmit(log, shard->now_ns);
	if (ps_log_must_report(log, shard->now_ns))
		report(shard, PS_BACKUP_UNREACHABLE, log->redial.why);
	publish_lag(shard);
	return work;
}

unsigned ps_replica_work(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	struct ps_channel *replaced = replica->receiver.replaced;
	unsigned work = shard->log ? run_log(shard) : 0;

	if (replaced) {
		replaced->ops->destroy(replaced);
		replica->receiver.replaced = NULL;
	}
	if (replica->serves_at_ns == TIL_NEVER)
		replica->serves_at_ns = shard->now_ns + PS_TAKE_OVER_NS;
	else if (replica->serves_at_ns && shard->now_ns >= replica->serves_at_ns)
		replica->serves_at_ns = 0;
	if (replica->paused_connections)
		work += ps_connections_resume(shard);
	return work;
}

uint64_t ps_replica_next_deadline(const struct ps_shard *shard)
{
	uint64_t serves_at_ns = shard->replica->serves_at_ns;
	uint64_t next_ns = shard->log ? ps_log_next_deadline(shard->log) : TIL_NEVER;

	return serves_at_ns == TIL_NEVER ? 0 : serves_at_ns ? til_min(next_ns, serves_at_ns) : next_ns;
}
