/* A table on a shard: its store, and the rounds and clocks that give it its consistency. */
#ifndef PS_SERVER_TABLE_H
#define PS_SERVER_TABLE_H

#include "protocol/id_index.h"
#include "server/round.h"
#include "server/state.h"
#include <tillite/fanout.h>

/* Counts one worker's pushes to a sync or bounded-staleness table. */
struct ps_clock {
	uint32_t pushes; /* Sync: pushes that have begun. Bounded staleness: those applied, from the slowest's count. */
	uint32_t incarnation; /* Of the worker that it counts. */
	bool is_member;
};

/* One round of a sparse sync table. */
struct ps_row_round {
	struct ps_id_index index;
	struct ps_buffer sums;
	struct ps_row_copy {
		struct ps_buffer batches;
		uint64_t bytes;
	} * copies; /* Each rank's buffered push, if the table is deterministic. */
	uint32_t arrived;
	uint32_t summed_ranks;
	uint64_t summed_bytes;
	uint32_t applied;
	bool closing;
};

/* A dense sync table whose answers the NIC reads from the live values; see zero_copy.c. */
struct ps_zero_copy {
	struct til_fanout *fanout; /* NULL for any other table. */
	uint32_t open_sets;
	uint32_t earlier_answers;            /* Begun before the open sets, and not yet acknowledged. */
	struct ps_exchange_list staged_sets; /* Wholly received, but not yet wholly applied. */
};

struct ps_table {
	struct til_ps_table_options options;
	struct ps_store *store;
	struct ps_shard *shard;
	uint64_t bytes; /* The size on the wire of this shard's share of a dense table. */
	unsigned shift; /* log2 of an element's size. */
	size_t row_bytes;
	uint32_t slowest; /* Sync: the number of the open round. Bounded staleness: the lowest clock. */
	uint32_t members; /* How many workers' clocks count. */
	uint32_t at_slowest;
	int missing; /* The rank of a lost worker that keeps every round from closing, or -1. */
	struct ps_clock *clocks;
	struct ps_exchange_list pushes;      /* The pushes of the open round. */
	struct ps_exchange_list pulls;       /* Pulls that wait for slower workers. */
	struct ps_heap_node *pulls_by_round; /* The same pulls, by the value of slowest that releases each. */
	struct ps_exchange_list copying; /* Observers' pulls whose rows must be copied before the next round closes. */
	struct ps_pull_snapshot
	        *snapshot; /* For observers' dense pulls, until the next round has filled it. Or NULL. */
	struct ps_update update;
	bool updating;
	uint8_t round_status; /* Of the last sparse round: 0, or a positive errno. */
	uint64_t ready_bytes;
	struct ps_zero_copy zero_copy;
	struct ps_round round;
	struct ps_row_round rows;
	struct ps_exchange_list deleting; /* Deletions whose ids have all arrived. */
	bool is_busy;                     /* It is in the shard's busy_tables. */
	bool is_unlogged;                 /* It has changed since its state was last logged. */
	TAILQ_ENTRY(ps_table) busy_link;  /* Or its place among the dropped ones. */
	uint32_t id;
	char name[TIL_PS_NAME_MAX];
};

/* table.c */

/*
 * The table that the request names. If there is none, or it is not of this kind, fails the exchange and returns NULL.
 */
struct ps_table *ps_table_of(struct ps_exchange *exchange, bool sparse);
/* Add a push to the open round. If that is not allowed, fails the exchange and returns false. */
bool ps_table_join_round(struct ps_exchange *exchange);
/* Answer the round's pushes and the pulls that waited for it, and open the next. */
void ps_table_end_round(struct ps_table *table);
void ps_table_begin_round_update(struct ps_table *table);
/* Advance the worker's clock, once its push to an async or bounded-staleness table has been applied. */
void ps_table_count_push(struct ps_exchange *exchange);
/* Finish a set, or a push to an async or bounded-staleness table, once its whole body has arrived. */
void ps_table_end_change(struct ps_exchange *exchange);
/* Fail a partly received push or set with til_last_error(). A push to a sync table also fails the job. */
void ps_table_fail_change(struct ps_exchange *exchange, int error);
/* Answer a pull as soon as the table's consistency allows. */
void ps_table_answer_pull(struct ps_exchange *exchange);
/* Call ps_table_answer_pull() again once the table's slowest has reached @round. */
void ps_table_wait_for_round(struct ps_exchange *exchange, uint32_t round);
/* Fail a request that needs a round which can never close. */
void ps_table_fail_for_missing(struct ps_exchange *exchange);
void ps_table_on_timer(struct ps_table *table);
void ps_table_add_worker(struct ps_table *table, uint32_t rank);
void ps_table_remove_worker(struct ps_table *table, uint32_t rank);
/* Set slowest and at_slowest from the members' clocks, and answer the pulls that this releases. */
void ps_table_find_slowest(struct ps_table *table);

/* shard.c */

/* Have the shard's next passes advance the table's staged sets, its copying, deleting or closing sparse round. */
void ps_shard_schedule_table(struct ps_table *table);

/* observer.c */

/* Answer a pull of a sync table by a worker that takes no part in its rounds. */
void ps_observer_pull(struct ps_exchange *exchange);
/* Save the elements before @end in table->snapshot, as the round is about to change them. */
void ps_observer_save(struct ps_table *table, uint64_t end);
/* Copy one batch of rows for the first pull in table->copying. */
void ps_observer_copy_rows(struct ps_table *table);

/* zero_copy.c */

void ps_zero_copy_begin_set(struct ps_exchange *exchange);
/* Apply one chunk of a staged set. Returns false if none can be applied now. */
bool ps_zero_copy_apply_staged(struct ps_table *table);

/* row_set.c */

/* Delete the next few rows for the first request in table->deleting. */
void ps_row_set_delete_slice(struct ps_table *table);

/* dense.c and rows.c */

int ps_dense_init_round(struct ps_table *table, uint32_t workers);
void ps_dense_remove_worker(struct ps_table *table, uint32_t rank);
int ps_rows_init_round(struct ps_table *table, uint32_t workers);
void ps_rows_free_round(struct ps_table *table);
/* Forget the open round's sums, all but which ids have already been updated. */
void ps_rows_drop_sums(struct ps_table *table);
/* Gather a body of ids in exchange->owned. */
ps_body_fn ps_rows_receive_ids;
/* Read one batch of a pull's rows, from byte @offset of its reply. Returns the byte count, or a negative errno. */
long ps_rows_read(struct ps_exchange *exchange, uint64_t offset, uint8_t *rows);
/* Start closing the round if every member's push is in. */
void ps_rows_check_round(struct ps_table *table);
/* Apply the next batch of a closing round's sums. Returns whether more remain. */
bool ps_rows_close_round(struct ps_table *table);

#endif
