/* The scheduler's state, and what its parts (roster, presence, barriers, registry, cuts) offer each other. */
#ifndef PS_SCHEDULER_INTERNAL_H
#define PS_SCHEDULER_INTERNAL_H

#include "cluster/scheduler/scheduler.h"
#include "protocol/nanoseconds.h"
#include <sys/queue.h>

enum {
	PS_RANK_LIST_SIZE = 200
};

/* How long hosts may take to read or write a checkpoint, whose size is unknown here. */
#define PS_DISK_TIMEOUT_NS (UINT64_C(3600) * 1000000000)

struct ps_control_peer {
	TAILQ_ENTRY(ps_control_peer) link;
	struct ps_bytes in;
	struct ps_bytes out;
	char address[PS_ADDRESS_SIZE];
	char name[PS_NAME_SIZE];
	unsigned missed_heartbeats;
	bool closing;

	/* From its hello. */
	bool admitted; /* And not yet gone. */
	char hostname[48];
	char machine[48];
	uint64_t network;
	uint32_t pid;
	uint32_t lcores;
	uint32_t asked_rank;
	uint32_t logical_workers;
	uint64_t join_timeout_ns;
	uint64_t join_deadline_ns;
	uint64_t join_warning_ns;

	unsigned roles; /* A worker that leaves loses that role. */
	int worker_rank;
	int server_rank;
	uint32_t first_shard;
	uint32_t own_shards;
	bool started;
	bool has_hosts;
	bool said_goodbye;
	bool exiting;
	int exit_status;
	char endpoint_address[TIL_CARD_MAX];

	bool in_barrier; /* Scratch, for naming the absent. */
	uint32_t leave_request;
	uint32_t presences_unconfirmed;
	uint32_t tables_made;
	bool holding;           /* It has had HOLD and no RELEASE. */
	bool checkpoint_awaits; /* The checkpoint's present phase waits for it. */
	bool writing;
};

enum ps_slot_state {
	PS_SLOT_EMPTY,
	PS_SLOT_TAKEN,
	PS_SLOT_LEFT,
	PS_SLOT_DIED
};

/* A worker's rank, which in an elastic job outlives its holders. */
struct ps_worker_slot {
	enum ps_slot_state state;
	struct ps_control_peer *peer; /* While it is connected. */
	char name[PS_NAME_SIZE];
	uint32_t unconfirmed_hosts; /* Hosts that have not yet seen its latest changes. */
	uint64_t step;
	struct ps_position position;
};

/* A request that is owed a reply. */
struct ps_waiter {
	TAILQ_ENTRY(ps_waiter) link;
	struct ps_control_peer *peer;
	uint32_t request;
	uint32_t table;
	bool wants_checkpoint; /* When its barrier is passed. */
	uint64_t since_ns;
	uint64_t deadline_ns;
};
TAILQ_HEAD(ps_waiters, ps_waiter);

struct ps_barrier {
	struct ps_waiters waiters;
	uint32_t arrived;
	uint32_t calls; /* As the first caller gave it. */
	uint64_t warn_at_ns;
};

struct ps_registered_table {
	struct ps_table_spec spec;
	uint32_t id;
	char owner[PS_NAME_SIZE];
	uint32_t hosts_to_answer;
	uint32_t refusals;
	bool restored;
	bool requested; /* From the hosts. It has no id before. */
	bool unopened;  /* Ordered for a checkpoint, and no worker has opened it since. */
	bool withdrawn; /* No host could make it, so its name is free again. */
	int status;
	char *why;
};

struct ps_registry {
	struct ps_registered_table **tables; /* By id. */
	uint32_t count;
	uint32_t names; /* Ever added. */
	void *by_name;  /* A tsearch() tree. */
	struct ps_waiters waiters;
	uint32_t restoring;
	bool has_sync;
};

enum ps_checkpoint_phase {
	PS_CHECKPOINT_IDLE,
	PS_CHECKPOINT_PREPARING,
	PS_CHECKPOINT_HOLDING,
	PS_CHECKPOINT_ADVANCING,
	PS_CHECKPOINT_CUTTING,
	PS_CHECKPOINT_WRITING,
	PS_CHECKPOINT_COMMITTING,
	PS_CHECKPOINT_DISCARDING,
};

struct ps_checkpointer {
	enum ps_checkpoint_phase phase;
	uint32_t attempt;
	uint32_t last_attempt; /* The job stops after this one; or 0. */
	uint32_t awaited_count;
	uint32_t writers;
	uint64_t step;
	uint64_t began_ns;
	uint64_t deadline_ns;
	uint64_t timer_ns;
	bool given_up;
	bool stuck; /* Given up long ago, and the disk has still not let go. */
	struct ps_waiters waiters;
	struct ps_waiters next_waiters; /* Asked after the cut. */
};

enum ps_job_phase {
	PS_JOB_GATHERING,
	PS_JOB_RESTORING,
	PS_JOB_STARTING,
	PS_JOB_RUNNING,
	PS_JOB_ENDED,
	PS_JOB_FAILED
};

struct ps_scheduler {
	struct ps_scheduler_config config;
	enum ps_job_phase phase;
	uint64_t now_ns;
	uint64_t next_heartbeat_ns;
	uint64_t start_deadline_ns;

	TAILQ_HEAD(, ps_control_peer) peers;
	struct ps_control_peer *local; /* The scheduler's own process. */
	bool has_had_local;
	char local_name[PS_NAME_SIZE];
	char address[PS_ADDRESS_SIZE];

	uint32_t worker_count;
	uint32_t worker_capacity;
	uint32_t workers_present;
	uint32_t workers_left;
	uint32_t shard_count;
	uint32_t host_count;
	uint32_t unstarted;
	struct ps_worker_slot *workers;
	struct ps_control_peer **servers;

	struct ps_barrier barriers[8]; /* By the set of roles. */
	struct ps_registry registry;
	struct ps_checkpointer checkpointer;
	struct ps_checkpoint_summary restored;
	struct ps_disk_job disk;
	bool disk_wanted;
};

#define PS_FOREACH_NODE(peer, scheduler)                                                                               \
	TAILQ_FOREACH (peer, &(scheduler)->peers, link)                                                                \
		if ((peer)->admitted)

static inline double ps_seconds(uint64_t ns)
{
	return (double)ns / 1e9;
}

/* A handler returns false if the message breaks the protocol. */
typedef bool ps_handler_fn(struct ps_scheduler *scheduler, struct ps_control_peer *peer,
                           const struct ps_message *message);

/* scheduler.c */
void ps_scheduler_fail(struct ps_scheduler *scheduler, int status, const char *format, ...) TIL_PRINTF(3, 4);
void ps_scheduler_broadcast(struct ps_scheduler *scheduler, const struct ps_message *message);
void ps_control_peer_reply(struct ps_control_peer *peer, uint32_t request, int status, uint64_t number,
                           const char *why);

/* waiters.c */
/* If memory has run out it fails the job and returns NULL. */
struct ps_waiter *ps_waiters_add(struct ps_scheduler *scheduler, struct ps_waiters *waiters,
                                 struct ps_control_peer *peer, uint32_t request, uint64_t timeout_ns);
void ps_waiters_answer(struct ps_waiters *waiters, struct ps_waiter *waiter, int status, uint64_t number,
                       const char *why);
void ps_waiters_answer_all(struct ps_waiters *waiters, int status, const char *why);
/* Drop the requests of @peer, or with NULL everyone's, and return how many there were. */
uint32_t ps_waiters_drop(struct ps_waiters *waiters, const struct ps_control_peer *peer);
/* As "workers 1, 3-7 and server 0". */
struct ps_rank_list {
	char text[PS_RANK_LIST_SIZE];
};
void ps_rank_list_add(struct ps_rank_list *list, const char *role, const bool *listed, uint32_t count);
/* Name the nodes for which @listed holds. */
struct ps_rank_list ps_list_nodes(struct ps_scheduler *scheduler,
                                  bool (*listed)(const struct ps_control_peer *peer, const void *context),
                                  const void *context);

/* admission.c: who may join. */
ps_handler_fn ps_admission_hello, ps_admission_logical_workers;
uint64_t ps_admission_tick(struct ps_scheduler *scheduler);

/* roster.c: ranks, shards and the start. */
void ps_peer_set_name(struct ps_control_peer *peer);
void ps_startup_begin(struct ps_scheduler *scheduler);
void ps_startup_restored(struct ps_scheduler *scheduler);
void ps_startup_welcome_newcomer(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t rank);
void ps_startup_send_hosts(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
ps_handler_fn ps_startup_started;
uint64_t ps_startup_tick(struct ps_scheduler *scheduler);
bool ps_position_set(struct ps_position *position, const void *data, size_t bytes);

/* presence.c: nodes that come and go while the job runs. */
void ps_presence_newcomer_started(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
/* @how completes a sentence that starts with the node's name. */
void ps_presence_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const char *how);
void ps_presence_check_end(struct ps_scheduler *scheduler);
ps_handler_fn ps_presence_leave, ps_presence_seen;

/* barriers.c */
ps_handler_fn ps_barriers_enter, ps_barriers_withdraw;
/* After a node has left. */
void ps_barriers_review(struct ps_scheduler *scheduler);
uint64_t ps_barriers_tick(struct ps_scheduler *scheduler);

/* registry.c */
ps_handler_fn ps_registry_open, ps_registry_made;
void ps_registry_note_restored(struct ps_scheduler *scheduler);
/* Before a cut, which would otherwise lose them. */
void ps_registry_load_unopened(struct ps_scheduler *scheduler);
uint64_t ps_registry_tick(struct ps_scheduler *scheduler);
void ps_registry_free(struct ps_registry *registry);

/* cuts.c: checkpoints. */
ps_handler_fn ps_checkpointer_request, ps_checkpointer_held, ps_checkpointer_reached, ps_checkpointer_cut_done,
        ps_checkpointer_written;
void ps_checkpointer_ask(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint32_t request);
void ps_checkpointer_worker_gone(struct ps_scheduler *scheduler, struct ps_control_peer *peer);
void ps_checkpointer_disk_done(struct ps_scheduler *scheduler);
uint64_t ps_checkpointer_tick(struct ps_scheduler *scheduler);
void ps_checkpointer_free(struct ps_scheduler *scheduler);

#endif
