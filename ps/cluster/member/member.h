/*
 * A process's membership of a job: one TCP connection to the scheduler, served by a control thread.
 * The process that the settings make the scheduler's host runs it too. Nothing here needs DPDK.
 * Any thread may call; every wait has a deadline and ends when the job fails.
 */
#ifndef PS_MEMBER_H
#define PS_MEMBER_H

#include "protocol/message.h"
#include "protocol/partition.h"
#include "protocol/round.h"
#include "protocol/table_spec.h"
#include <tillite/engine.h>
#include <tillite/ps_control.h>

#define PS_ALL_ROLES (TIL_PS_SCHEDULER | TIL_PS_SERVER | TIL_PS_WORKER)

struct ps_checkpoint_stats;
struct ps_member;

/* Fixed once the process has joined. */
#define PS_TRANSLATION_SIZE 224

struct ps_membership {
	int worker_rank; /* Or -1. */
	int server_rank; /* Or -1. */
	uint32_t worker_count;
	uint32_t worker_capacity; /* Ranks stay below it; above worker_count only in an elastic job. */
	uint32_t reader_capacity;
	uint32_t reader_rank;
	bool is_reader;
	uint32_t server_count;         /* At the start. */
	uint32_t replicas;             /* Copies of each shard: 1 or 2. */
	int host;                      /* Its rank as a host (see partition.h), or -1. */
	uint32_t lcores;               /* Those that run shards; 0 unless it is a host. */
	uint32_t host_capacity;        /* Hosts' ranks stay below it. Only a job with replicas has room for more. */
	uint32_t busy_threads_on_host; /* Workers and server lcores of the job on this machine. */
	bool one_host;
	bool elastic;
	bool replacement;
	uint32_t incarnation;          /* Tells this process from earlier ones of its rank. 0 for an initial member. */
	uint8_t token[PS_TOKEN_BYTES]; /* Guards the data connections. */
	uint64_t restored_number;      /* The checkpoint that the job resumes, or 0. */
	uint64_t restored_step;
	bool has_restored_state; /* That checkpoint holds what this initial worker had attached. */
	bool tracks_changes;     /* The job's checkpoints are incremental. */
	/* If a control connection crosses NAT, words that go before the cause of a failure to connect; else "". */
	char translation[PS_TRANSLATION_SIZE];
	const void *restored_position;
	size_t restored_position_bytes;
};

/* A process that hosts shards. */
struct ps_host {
	char endpoint_address[TIL_CARD_MAX]; /* "" while no process has this rank. */
	char name[96];                       /* For errors, as "server 1 (pid 4242 on node7)". */
	uint32_t lcores;
	uint32_t incarnation; /* Tells this process from earlier ones of its rank. 0 for an initial member. */
};

/* A table of a checkpoint that is served. It keeps its id from one checkpoint to the next, while its shape stays. */
struct ps_served_table {
	struct ps_table_spec spec;
	uint32_t id;
};

enum ps_presence {
	PS_WORKER_JOINED,
	PS_WORKER_LEFT,
	PS_WORKER_DIED
};

/*
 * Callbacks. They run on the control thread and must return promptly, except those that run on the background
 * thread. None runs before ps_member_start(). A host is a process that has shards.
 */
struct ps_member_events {
	void *context;
	/* The job is over, or has dropped this worker: @why names the node and the cause. */
	void (*failed)(void *context, const char *why);
	/*
	 * On hosts and workers. A joining worker's connections come only after this has returned. Readers are announced
	 * to hosts too, with ranks from worker_capacity on.
	 */
	void (*presence)(void *context, uint32_t rank, enum ps_presence presence, uint32_t incarnation);
	/* On hosts, background thread: create the table on each own shard. Returns 1 if it @restores it. */
	int (*create_table)(void *context, uint32_t id, const struct ps_table_spec *spec, bool restores);
	/*
	 * On hosts, background thread: end the requests on the table and destroy it, if it was created.
	 * If it returns -EAGAIN it is called again soon, with the next @attempt; the first is 0.
	 */
	int (*drop_table)(void *context, uint32_t id, unsigned attempt);

	/* For every map, the first included, which comes before ps_member_start() returns. Copy what you keep. May be
	 * NULL. */
	void (*map_changed)(void *context, const struct ps_partition_map *map, const struct ps_host *hosts,
	                    uint32_t host_count);
	/* On hosts, background thread: once for each ps_member_queue_map_work(). -EAGAIN is as for `drop_table`. */
	int (*map_work)(void *context, unsigned attempt);
	/* After each of the member's ticks, once it has its first map. Returns when it wants the next. May be NULL. */
	uint64_t (*tick)(void *context, uint64_t now_ns);

	/* A checkpoint's steps follow. On workers: stop as early as possible, and call ps_member_checkpoint_held(). */
	void (*checkpoint_hold)(void *context, uint32_t order);
	/*
	 * On workers, perhaps several times: run on to @step and through @count more @rounds (see ps_round_at()), then
	 * call ps_member_checkpoint_reached(). For TIL_NEVER, which comes without a hold, call it at once.
	 */
	void (*checkpoint_advance)(void *context, uint32_t order, uint64_t step, const void *rounds, size_t count);
	/* On hosts, background thread: take the cut, a frozen snapshot of each primary's first @tables ids. */
	int (*checkpoint_cut)(void *context, uint32_t tables, uint64_t number, uint64_t parent);
	/* On workers, after the cut or when the checkpoint is given up: carry on. */
	void (*checkpoint_release)(void *context);
	/* On hosts, background thread: write the snapshots. Each puts its receipt, to free(), at its shard's number. */
	int (*checkpoint_write)(void *context, uint64_t number, char **receipts);
	/*
	 * On a worker that has sent state: runs now and then on a thread that waits in a barrier, or @for_checkpoint.
	 * An error ends that wait.
	 */
	int (*waiting)(void *context, bool for_checkpoint);

	/* These two run now and then on a server that has no scheduler, and may be NULL. Whether anyone still needs it.
	 */
	bool (*is_in_use)(void *context);
	/* The rank of a present worker that has told the shards that it has finished, or -1. */
	int (*find_finished)(void *context);

	/* In a job that serves checkpoints, on the background thread. Load one beside the one that is being served. */
	int (*serving_load)(void *context, uint64_t number, uint32_t version, const struct ps_served_table *tables,
	                    uint32_t count);
	/* Serve the loaded checkpoint if @adopts, and otherwise discard it. */
	void (*serving_switch)(void *context, bool adopts);
	/* Free the tables that are no longer served. Returns true if some are still in use, to be called again soon. */
	bool (*serving_free_old)(void *context);
};

/* The member whose user's callback this thread is running, or NULL. Closing it there would wait for that callback. */
extern _Thread_local const struct ps_member *ps_calling_back __attribute__((tls_model("initial-exec")));

/* Run @call, which calls the user, with ps_calling_back set. */
#define PS_CALL_BACK(member, call)                                                                                     \
	do {                                                                                                           \
		const struct ps_member *outer_member = ps_calling_back;                                                \
		ps_calling_back = (member);                                                                            \
		call;                                                                                                  \
		ps_calling_back = outer_member;                                                                        \
	} while (0)

/* Join the job and wait for its other nodes. It fills in the @settings that the launcher's variables imply. */
int ps_member_join(struct til_settings *settings, const struct til_ps_options *options, struct ps_member **member);
const struct ps_membership *ps_member_info(const struct ps_member *member);
/* Publish @endpoint_address ("" if this process hosts no shard), enable the events, and wait for every host's. */
int ps_member_start(struct ps_member *member, const char *endpoint_address, const struct ps_member_events *events);
/* The partition map as it was when this process joined. Its count of shards holds for the whole job. */
const struct ps_partition_map *ps_member_first_map(const struct ps_member *member);
/* @epoch is that of the copy that @report concerns. Never blocks. */
void ps_member_report_shard(struct ps_member *member, uint32_t shard, uint32_t epoch, enum ps_shard_report report,
                            const char *why);
/* On a host: have the background thread call `map_work`, after the tasks that it has been given so far. */
void ps_member_queue_map_work(struct ps_member *member);

/* Ask the options' `interrupted`, if there is one. */
bool ps_member_is_interrupted(const struct ps_member *member);

/* Tell the job that this worker has finished. Its shards, if any, still serve. -ETIMEDOUT if there is no scheduler. */
int ps_member_leave(struct ps_member *member);
/* Wait until every worker has left and any checkpoint is written. -EAGAIN after @wait_ns. */
int ps_member_await_end(struct ps_member *member, uint64_t wait_ns);
/* No event runs after this. */
void ps_member_close(struct ps_member *member);
/* From an exit handler: tell the scheduler the exit status, and give it a moment to pass that on. */
void ps_member_announce_exit(struct ps_member *member, int status);
/* In a forked child: close the descriptors and touch nothing else. */
void ps_member_close_in_child(struct ps_member *member);

/*
 * This process cannot go on. That fails the job, unless it is a worker of an elastic job and @aborts is false: then it
 * alone is dropped. Never blocks. If the job has failed already, the `failed` event gives that earlier cause.
 */
void ps_member_fail(struct ps_member *member, const char *why, bool aborts);
/* On a host of an elastic job: have a worker dropped. Never blocks. */
void ps_member_drop_worker(struct ps_member *member, uint32_t rank, const char *why);
/* 0, or -ECONNABORTED with the cause. */
int ps_member_status(struct ps_member *member);
bool ps_member_is_present(struct ps_member *member, enum til_ps_role role, int rank);

/* Agree on a table and wait until every host has it. Ids count from 0. Returns 1 if it was restored. */
int ps_member_open_table(struct ps_member *member, const struct ps_table_spec *spec, uint32_t *id);
/* Wait until every host has destroyed the table. Its id is never used again. */
int ps_member_drop_table(struct ps_member *member, uint32_t id);
/* On a reader: look a table up, waiting up to @wait_ns for it to exist. */
int ps_member_find_table(struct ps_member *member, const char *name, uint64_t wait_ns, struct ps_served_table *table);
int ps_member_barrier(struct ps_member *member, unsigned roles, unsigned calls, uint64_t timeout_ns);
void ps_member_on_mail(struct ps_member *member, til_ps_mail_fn *handler, void *context);
int ps_member_mail(struct ps_member *member, enum til_ps_role role, int rank, const void *data, size_t bytes);

int ps_member_checkpoint_begin(struct ps_member *member);
int ps_member_checkpoint_wait(struct ps_member *member);
/* A barrier of the workers, then one checkpoint that they all wait for. */
int ps_member_checkpoint_together(struct ps_member *member);
/* Report how far this worker has to run. @order is that of the latest hold or advance. Never blocks. */
void ps_member_checkpoint_held(struct ps_member *member, uint32_t order, uint64_t step, const struct ps_round *rounds,
                               size_t count);
/* Report its step and data position, and whether it has @changed a table since its last report. Never blocks. */
void ps_member_checkpoint_reached(struct ps_member *member, uint32_t order, uint64_t step, bool changed,
                                  const void *position, size_t bytes);
/* Send what this worker has attached, and then say which step and position it belongs to. Neither blocks. */
void ps_member_send_state(struct ps_member *member, const void *state, size_t bytes);
void ps_member_commit_state(struct ps_member *member, uint64_t step, bool is_idle, const void *position, size_t bytes);
/* These are til_ps_restored_state() and til_ps_restored_seed(). */
int ps_member_fetch_state(struct ps_member *member, void **state, size_t *bytes, int *owner);
int ps_member_saved_seed(struct ps_member *member, const char *table, uint64_t *seed);
/* NULL unless the scheduler is in this process and the job has a checkpoint-dir. */
const struct ps_checkpoint_stats *ps_member_checkpoint_stats(const struct ps_member *member);
/* The counter of checkpoints that could not be served. NULL unless the scheduler is in this process. */
const uint64_t *ps_member_skipped_checkpoints(const struct ps_member *member);

#endif
