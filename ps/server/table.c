#include "server/replica/replica.h"

#include <stdio.h>
#include <string.h>

static bool is_sync(const struct ps_table *table)
{
	return table->options.consistency == TIL_PS_SYNC;
}

static bool is_sparse(const struct ps_table *table)
{
	return !table->options.length;
}

int ps_table_create(const struct ps_shard *shard, uint32_t id, const struct ps_table_spec *spec,
                    struct ps_table **created)
{
	const struct ps_shard_options *options = &shard->options;
	struct ps_store_place place = {options->index, options->count, .numa_node = options->numa_node,
	                               .read_only = options->read_only};
	struct ps_table *table;
	int status;

	if (id >= PS_MAX_TABLES)
		return til_fail(-E2BIG, "a job holds at most %u tables", PS_MAX_TABLES);
	table = calloc(1, sizeof(*table));
	if (!table || !(table->clocks = calloc(options->worker_capacity + 1, sizeof(*table->clocks)))) {
		free(table);
		return til_fail(-ENOMEM, "out of memory for table \"%s\"", spec->name);
	}
	table->options = spec->options;
	table->shard = (struct ps_shard *)shard;
	table->id = id;
	table->shift = (unsigned)__builtin_ctzl(ps_type_size(spec->options.type));
	table->row_bytes = ps_row_bytes(&spec->options);
	table->missing = -1;
	memcpy(table->name, spec->name, sizeof(table->name));
	TAILQ_INIT(&table->pushes);
	TAILQ_INIT(&table->pulls);
	TAILQ_INIT(&table->copying);
	TAILQ_INIT(&table->deleting);
	if (!is_sparse(table))
		place.range = ps_table_range(&spec->options, id, options->index, options->count);
	table->bytes = (place.range.end - place.range.begin) << table->shift;

	status = ps_store_create(spec, &place, &table->store);
	if (!status && is_sync(table) && !options->read_only)
		status = (is_sparse(table) ? ps_rows_init_round : ps_dense_init_round)(table, options->worker_count);
	if (status)
		ps_table_destroy(table);
	else
		*created = table;
	return status;
}

void ps_table_destroy(struct ps_table *table)
{
	assert(!table->zero_copy.fanout);
	if (table->store)
		ps_store_destroy(table->store);
	ps_round_free(&table->round);
	ps_rows_free_round(table);
	free(table->clocks);
	free(table);
}

struct ps_store *ps_table_store(const struct ps_table *table)
{
	return table->store;
}

const char *ps_table_name(const struct ps_table *table)
{
	return table->name;
}

static struct ps_table *find_table(struct ps_exchange *exchange)
{
	exchange->table = ps_shard_table(exchange->connection->shard, exchange->header.target);
	if (!exchange->table)
		ps_exchange_fail(exchange, -ENOENT, "the server has no table %u", exchange->header.target);
	return exchange->table;
}

struct ps_table *ps_table_of(struct ps_exchange *exchange, bool sparse)
{
	struct ps_table *table = find_table(exchange);

	if (table && is_sparse(table) != sparse) {
		ps_exchange_fail(exchange, -EINVAL, "table \"%s\" is %s", table->name, sparse ? "dense" : "sparse");
		return NULL;
	}
	return table;
}

static void set_rate(struct ps_exchange *exchange)
{
	struct ps_table_spec spec = {.options = exchange->table->options};
	double rate;

	memcpy(&rate, &exchange->header.count, sizeof(rate));
	memcpy(spec.name, exchange->table->name, sizeof(spec.name));
	if (ps_spec_check_learning_rate(&spec, rate)) {
		ps_exchange_fail(exchange, -EINVAL, "%s", til_last_error());
		return;
	}
	ps_store_set_learning_rate(exchange->table->store, rate);
	ps_exchange_finish(exchange);
}

void ps_rate_begin(struct ps_exchange *exchange)
{
	if (find_table(exchange))
		exchange->body.on_end = set_rate;
}

void ps_table_fail_for_missing(struct ps_exchange *exchange)
{
	const struct ps_table *table = exchange->table;
	uint32_t rank = (uint32_t)table->missing;
	bool left = table->shard->peers[rank].initial_member == PS_PEER_LEFT;

	ps_exchange_fail(exchange, -EPIPE, "round %u of table \"%s\" cannot close: worker %u %s%s", table->slowest + 1,
	                 table->name, rank, ps_shard_loss_reason(table->shard, rank),
	                 left ? "; give every worker the same number of steps, or the table the option "
	                        "continue_without_leavers"
	                      : "");
}

bool ps_table_join_round(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	uint32_t rank = exchange->connection->rank;
	struct ps_clock *clock = &table->clocks[rank];

	if (table->missing >= 0) {
		ps_table_fail_for_missing(exchange);
	} else if (!clock->is_member) {
		ps_exchange_fail(exchange, -EPERM,
		                 "worker %u joined a running job, so it cannot push to sync table \"%s\"", rank,
		                 table->name);
	} else if (clock->pushes != table->slowest || exchange->header.round != table->slowest) {
		ps_exchange_fail(exchange, -ECONNABORTED,
		                 "worker %u pushed round %u of table \"%s\" out of order, in round %u", rank,
		                 exchange->header.round + 1, table->name, table->slowest + 1);
	} else {
		clock->pushes++;
		ps_exchange_wait(exchange, &table->pushes);
		return true;
	}
	return false;
}

void ps_table_begin_round_update(struct ps_table *table)
{
	if (!table->updating)
		ps_store_begin_update(table->store, table->members, &table->update);
	table->updating = true;
}

void ps_table_wait_for_round(struct ps_exchange *exchange, uint32_t round)
{
	ps_exchange_wait(exchange, &exchange->table->pulls);
	/* In the key's high half, a round wraps around as the key does. */
	ps_heap_insert(&exchange->table->pulls_by_round, &exchange->wait.by_round, (uint64_t)round << 32);
}

static void release_pulls(struct ps_table *table)
{
	while (table->pulls_by_round && (int32_t)((uint32_t)(table->pulls_by_round->key >> 32) - table->slowest) <= 0) {
		struct ps_exchange *pull = PS_OWNER_OF(table->pulls_by_round, struct ps_exchange, wait.by_round);

		ps_exchange_leave_queue(pull);
		ps_table_answer_pull(pull);
	}
}

__attribute__((noinline)) static void answer_clocked_pull(struct ps_exchange *exchange)
{
	const struct ps_table *table = exchange->table;
	const struct ps_clock *clock = &table->clocks[exchange->connection->rank];
	uint32_t own = exchange->header.round + (exchange->header.flags & PS_FLAG_PUSH ? 1 : 0);
	uint32_t staleness = is_sync(table) ? 0 : table->options.staleness;
	/* One worker may evaluate while the others, with fewer pushes made, wait for it at a barrier. */
	bool ignores_clocks = !is_sync(table) && exchange->header.op == PS_OP_READ;

	if (is_sync(table) && !clock->is_member)
		ps_observer_pull(exchange);
	else if (!clock->is_member || ignores_clocks || exchange->header.flags & PS_FLAG_ROUND ||
	         (int64_t)(int32_t)(own - table->slowest) <= staleness)
		ps_exchange_finish(exchange);
	else if (table->missing >= 0)
		ps_table_fail_for_missing(exchange);
	else
		ps_table_wait_for_round(exchange, own - staleness);
}

void ps_table_answer_pull(struct ps_exchange *exchange)
{
	if (exchange->table->options.consistency == TIL_PS_ASYNC)
		ps_exchange_finish(exchange);
	else
		answer_clocked_pull(exchange);
}

void ps_table_end_round(struct ps_table *table)
{
	assert(is_sync(table));
	table->slowest++;
	table->updating = false;
	while (!TAILQ_EMPTY(&table->pushes))
		ps_exchange_finish(TAILQ_FIRST(&table->pushes));
	release_pulls(table);
}

void ps_table_find_slowest(struct ps_table *table)
{
	uint32_t least = UINT32_MAX;

	table->at_slowest = 0;
	for (uint32_t rank = 0; rank < table->shard->options.worker_capacity; rank++) {
		uint32_t lead = table->clocks[rank].pushes - table->slowest;

		if (!table->clocks[rank].is_member || lead > least)
			continue;
		table->at_slowest = lead < least ? 1 : table->at_slowest + 1;
		least = lead;
	}
	if (table->at_slowest)
		table->slowest += least;
	release_pulls(table);
}

/*
 * A newcomer counts from its first push, so that nobody waits for one that only pulls. That push reaches each shard at
 * another round, which the reply names. The newcomer then counts its own pulls from the lowest of those rounds, and
 * until it knows that one they do not wait. Otherwise it could wait on one shard for a worker that waits for it on
 * another.
 */
static void admit_newcomer(struct ps_exchange *exchange)
{
	assert(exchange->table->shard->peers[exchange->connection->rank].state == PS_PEER_PRESENT);
	ps_table_add_worker(exchange->table, exchange->connection->rank);
	exchange->table->clocks[exchange->connection->rank].incarnation = exchange->connection->peer->incarnation;
	exchange->header.flags |= PS_FLAG_ROUND;
	exchange->header.round = exchange->table->slowest;
	if (exchange->body.progress) {
		ps_progress_edit(exchange)->flags |= PS_PROGRESS_NAMES_ROUND;
		ps_progress_edit(exchange)->number = exchange->header.round;
	}
	if (exchange->table->shard->log)
		ps_log_clock(exchange->table, exchange->connection->rank);
}

__attribute__((noinline)) static void advance_clock(struct ps_exchange *exchange)
{
	struct ps_table *table = exchange->table;
	uint32_t rank = exchange->connection->rank;
	struct ps_clock *clock = &table->clocks[rank];

	if (!clock->is_member)
		admit_newcomer(exchange);
	clock->pushes++;
	if (table->shard->log)
		ps_log_clock(table, rank);
	if (clock->pushes - 1 != table->slowest || --table->at_slowest)
		return;
	ps_shard_count_straggler(table->shard, rank);
	ps_table_find_slowest(table);
}

void ps_table_count_push(struct ps_exchange *exchange)
{
	if (exchange->table->options.consistency == TIL_PS_STALE)
		advance_clock(exchange);
}

void ps_table_end_change(struct ps_exchange *exchange)
{
	if (exchange->header.flags & PS_FLAG_PUSH)
		ps_table_count_push(exchange);
	ps_exchange_finish(exchange);
}

void ps_table_fail_change(struct ps_exchange *exchange, int error)
{
	const struct ps_table *table = exchange->table;

	/* Part of the round's sum is lost, so its result would be wrong. */
	if (table->options.consistency == TIL_PS_SYNC && !(exchange->header.flags & PS_FLAG_SET)) {
		ps_exchange_fail(exchange, -ECONNABORTED, "a round of table \"%s\" failed on the server: %s",
		                 table->name, til_last_error());
		return;
	}
	if (table->options.consistency == TIL_PS_STALE && exchange->header.flags & PS_FLAG_PUSH &&
	    !table->clocks[exchange->connection->rank].is_member)
		admit_newcomer(exchange);
	ps_exchange_fail(exchange, error, "%s", til_last_error());
	/* The worker counts a refused push, so the shard must too, or their clocks would disagree. */
	exchange->body.on_end = ps_table_end_change;
}

void ps_table_add_worker(struct ps_table *table, uint32_t rank)
{
	if (table->clocks[rank].is_member || table->options.consistency == TIL_PS_ASYNC)
		return;
	table->clocks[rank] = (struct ps_clock){table->slowest, .is_member = true};
	table->members++;
	table->at_slowest++;
}

static void stop_rounds(struct ps_table *table, uint32_t missing)
{
	struct ps_exchange *last = TAILQ_LAST(&table->pulls, ps_exchange_list);

	table->missing = (int)missing;
	while (!TAILQ_EMPTY(&table->pushes))
		ps_table_fail_for_missing(TAILQ_FIRST(&table->pushes));
	/* Members' pulls now fail. An observer's may rejoin the queue, so stop at the one that is last now. */
	while (last) {
		struct ps_exchange *pull = TAILQ_FIRST(&table->pulls);

		if (pull == last)
			last = NULL;
		ps_exchange_leave_queue(pull);
		ps_table_answer_pull(pull);
	}
}

static void remove_round_member(struct ps_table *table, uint32_t rank)
{
	bool may_go_on = table->options.flags & TIL_PS_CONTINUE_WITHOUT_LEAVERS &&
	                 table->shard->peers[rank].initial_member == PS_PEER_LEFT &&
	                 table->clocks[rank].pushes == table->slowest;

	if (table->missing >= 0)
		return;
	if (!may_go_on) {
		stop_rounds(table, rank);
	} else if (is_sparse(table)) {
		ps_rows_check_round(table);
	} else if (table->bytes) {
		ps_dense_remove_worker(table, rank);
	}
}

void ps_table_remove_worker(struct ps_table *table, uint32_t rank)
{
	if (!table->clocks[rank].is_member)
		return;
	table->clocks[rank].is_member = false;
	assert(table->members);
	table->members--;
	if (table->shard->log) {
		ps_log_clock(table, rank);
		ps_log_table_later(table);
	}
	if (is_sync(table))
		remove_round_member(table, rank);
	else if (table->clocks[rank].pushes == table->slowest && !--table->at_slowest)
		ps_table_find_slowest(table);
}

static bool is_slowest(const void *context, uint32_t rank)
{
	const struct ps_table *table = context;

	return table->clocks[rank].is_member && table->clocks[rank].pushes == table->slowest;
}

void ps_table_on_timer(struct ps_table *table)
{
	char ranks[PS_RANKS_TEXT_MAX], text[TIL_ERROR_MAX];

	if (TAILQ_EMPTY(&table->pushes) && TAILQ_EMPTY(&table->pulls))
		return;
	snprintf(text, sizeof(text), "%s %u of table \"%.64s\" waits for %s", is_sync(table) ? "round" : "step",
	         table->slowest + 1, table->name, ps_shard_name_ranks(table->shard, is_slowest, table, ranks));
	ps_exchange_report_slow(table->shard, is_sync(table) ? &table->pushes : &table->pulls, text);
}
