/* A copy's role, as the partition map gives it: taking over as the primary, and handing over to the backup. */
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

void ps_replica_stop(struct ps_shard *shard)
{
	ps_primary_stop_logs(shard);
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

static int take_over(struct ps_shard *shard, uint32_t epoch)
{
	struct ps_replica *replica = shard->replica;

	if (replica->receiver.has_failed)
		return til_fail(-EIO, "shard %u has lost its primary, and its backup could not apply the log",
		                shard->options.index);
	ps_backup_stop(shard);
	replica->is_backup = replica->is_handing_over = false;
	replica->last_commit = 0;
	replica->serves_at_ns = TIL_NEVER;
	shard->options.epoch = epoch;
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id])
			ps_table_take_over(shard->tables[id]);
	return 0;
}

/* Drop the open requests and their sums, which are not logged. Once the log has drained, both copies are then equal. */
static void stop_serving(struct ps_shard *shard)
{
	ps_shard_close_connections(shard);
	ps_collectives_close_all(shard);
	ps_mailbox_worker_gone(shard);
	for (uint32_t id = 0; id < shard->table_limit; id++)
		if (shard->tables[id] && !shard->tables[id]->options.length)
			ps_rows_drop_sums(shard->tables[id]);
	shard->replica->is_backup = shard->replica->is_handing_over = true;
}

int ps_shard_lead(struct ps_shard *shard, const struct ps_partition *partition, const struct ps_shard_address *backup,
                  const struct ps_shard_address *successor)
{
	struct ps_replica *replica = shard->replica;
	bool is_new_epoch = shard->options.epoch != partition->primary_epoch;
	int status = 0;

	/* A handover was abandoned before this primary heard of it. The workers will send everything again. */
	if (is_new_epoch && !replica->is_backup)
		stop_serving(shard);
	if (replica->is_backup && (is_new_epoch || !replica->is_handing_over))
		status = take_over(shard, partition->primary_epoch);
	if (!status)
		status = ps_primary_update_logs(shard, partition, backup, successor);
	if (status || !partition->is_handing_over || !shard->log)
		return status;
	if (!replica->is_handing_over)
		stop_serving(shard);
	replica->last_commit = ps_log_begin(shard->log);
	return 0;
}

bool ps_shard_is_handing_over(const struct ps_shard *shard)
{
	return shard->replica->is_handing_over;
}

void ps_shard_become_backup(struct ps_shard *shard, uint32_t epoch)
{
	assert(shard->replica->is_handing_over);
	ps_primary_stop_logs(shard);
	shard->replica->is_handing_over = false;
	shard->replica->receiver = (struct ps_log_receiver){0};
	shard->options.epoch = epoch;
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

	if (hello->epoch != shard->options.epoch || hello->is_log != replica->is_backup || replica->is_handing_over)
		return til_fail(-ESTALE, "it has shard %u as its %s since epoch %u, not %u", shard->options.index,
		                replica->is_backup ? "backup" : "primary", shard->options.epoch, hello->epoch);
	if (replica->serves_at_ns)
		return til_fail(-EAGAIN, "it waits for the lease of the shard's last primary to end");
	if (hello->is_log && (replica->receiver.has_begun || replica->receiver.replaced))
		return til_fail(-EBUSY, "the backup of shard %u already has a log", shard->options.index);
	return 0;
}

unsigned ps_replica_work(struct ps_shard *shard)
{
	struct ps_replica *replica = shard->replica;
	struct ps_channel *replaced = replica->receiver.replaced;
	/* Before a copy logs its next slice, which may be one row that is large enough to keep them paused. */
	unsigned work = replica->paused_connections ? ps_connections_resume(shard) : 0;

	if (shard->log)
		work += ps_primary_work(shard);
	if (replaced) {
		replaced->ops->destroy(replaced);
		replica->receiver.replaced = NULL;
	}
	if (replica->serves_at_ns == TIL_NEVER)
		replica->serves_at_ns = shard->now_ns + PS_TAKE_OVER_NS;
	else if (replica->serves_at_ns && shard->now_ns >= replica->serves_at_ns)
		replica->serves_at_ns = 0;
	return work;
}

uint64_t ps_replica_next_deadline(const struct ps_shard *shard)
{
	uint64_t serves_at_ns = shard->replica->serves_at_ns;
	uint64_t next_ns = shard->log ? ps_primary_next_deadline(shard) : TIL_NEVER;

	return serves_at_ns == TIL_NEVER ? 0 : serves_at_ns ? til_min(next_ns, serves_at_ns) : next_ns;
}
