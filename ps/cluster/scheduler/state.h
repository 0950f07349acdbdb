/* The scheduler's state. Only one thread uses it. */
#ifndef PS_SCHEDULER_STATE_H
#define PS_SCHEDULER_STATE_H

#include "cluster/scheduler/placement_policy.h"
#include "cluster/scheduler/scheduler.h"
#include <string.h>
#include <sys/queue.h>

/* How long hosts may take to read or write a checkpoint, whose size is unknown here. */
#define PS_DISK_TIMEOUT_NS (UINT64_C(3600) * 1000000000)

/* An unbroken series of reports that one copy of a shard cannot be reached. */
struct ps_outage {
	uint32_t epoch; /* That copy's, or 0. */
	uint64_t first_ns;
	uint64_t last_ns;
};

/* A connection to the scheduler, and the node at its other end. */
struct ps_control_peer {
	TAILQ_ENTRY(ps_control_peer) link;
	TAILQ_ENTRY(ps_control_peer) pending_link;
	bool is_pending;
	struct ps_scheduler *scheduler;
	void *connection;
	struct ps_bytes in;
	struct ps_bytes out;
	char address[PS_ADDRESS_SIZE]; /* The scheduler's own IP address on this connection. */
	char source[PS_ADDRESS_SIZE];  /* Where the connection comes from, or "". */
	char name[PS_NAME_SIZE];       /* For errors, as "worker 3 (pid 4242 on node7)". */
	unsigned missed_heartbeats;
	bool closing; /* The scheduler wants the connection closed, and ignores its input. */

	/* Set when the node is admitted. */
	bool admitted; /* It is a member of the job now. */
	struct ps_control_hello hello;
	uint32_t logical_workers; /* How many of the job's `workers` it counts as. Above 1 only for ps-lite programs. */
	uint64_t join_deadline_ns;
	uint64_t join_warning_ns;

	unsigned roles; /* A worker that leaves loses that role. */
	int worker_rank;
	int server_rank;
	uint32_t reader_rank;
	uint64_t missed_table_ns; /* When a reader first asked for a table that is not served, or 0. */
	int host;                 /* Its rank as a host, or -1. */
	uint32_t lcores;          /* Those that run shards; 0 unless it is a host. */
	uint32_t busy_threads_on_host;
	bool started; /* It has sent START. */
	bool has_map; /* It has been sent MAP, and so may use the job. */
	bool said_goodbye;
	bool exiting;
	int exit_status;
	char endpoint_address[TIL_CARD_MAX];
	bool has_network_port;
	bool is_loading; /* It has been sent LOAD or SWITCH, and has not answered. */

	/* In a job with replicas. */
	uint32_t map_epoch;     /* Of the last map that it was sent. */
	uint32_t incarnation;   /* A server's, as in ps_host. */
	unsigned missed_probes; /* A server's. */
	bool is_draining;
	unsigned backoffs;         /* How often backups on this server have failed. */
	uint64_t avoided_until_ns; /* It gets no new backup until then. */
	struct ps_outage outage;   /* What a worker or reader has reported of @outage_shard. */
	uint32_t outage_shard;
	struct ps_returner *returner; /* From its REJOIN until it is a member again. */
	bool has_old_tasks;           /* It may still be writing for an earlier scheduler. */

	bool in_barrier; /* Used only while listing the nodes that a barrier waits for. */
	uint32_t leave_request;
	/* What a host has yet to confirm, oldest first: ranks (readers' from worker_capacity on), and tables' ids. */
	struct ps_bytes unconfirmed_presences;
	struct ps_bytes unconfirmed_drops;
	uint32_t tables_made;        /* No table with an id below this waits for this host's TABLE_MADE. */
	uint32_t old_tables_owed;    /* The TABLE_MADEs still to come for tables that were made before it joined. */
	bool holding;                /* It has been sent HOLD, and no RELEASE since. */
	bool checkpoint_awaits;      /* The checkpoint's current phase waits for its answer. */
	bool writing;                /* It has been sent CUT, and has not yet answered WRITTEN. */
	bool has_attached;           /* It gives its own state to checkpoints. */
	uint64_t held_step;          /* The step that it last named in HELD. */
	struct ps_state *next_state; /* Between STATE and STATE_STEP. */
};

enum ps_slot_state {
	PS_SLOT_EMPTY,
	PS_SLOT_TAKEN,
	PS_SLOT_LEFT,
	PS_SLOT_DIED
};

/* The state of one worker rank. In an elastic job several processes may hold it, one after another. */
struct ps_worker_slot {
	enum ps_slot_state state;
	struct ps_control_peer *peer; /* While it is connected. */
	char name[PS_NAME_SIZE];
	uint32_t unconfirmed_hosts; /* PRESENCE messages about this rank that hosts have yet to confirm. */
	uint32_t incarnation;       /* How many workers have joined the running job in this rank. */
	uint32_t logical_workers;   /* The most that a departed holder counted as, or 0. */
	uint64_t changed_ns;        /* When @state last changed. */
	bool initial_left;          /* The initial worker of this rank has left, and not died. */
	bool given_up;              /* The launcher will start no replacement. */
	uint64_t step;
	struct ps_position position;
	struct ps_state *attached; /* Or NULL. */
};

/* One reader's rank, which the next reader reuses. */
struct ps_reader_slot {
	struct ps_control_peer *peer; /* Or NULL. */
	uint32_t incarnation;
	uint32_t unconfirmed_hosts; /* Hosts that have yet to confirm that they expect its connections. */
	bool is_awaited;            /* Its reader has yet to come back to this restarted scheduler. */
};

/* A request that is owed a reply. */
struct ps_waiter {
	TAILQ_ENTRY(ps_waiter) link;
	struct ps_control_peer *peer;
	uint32_t request;
	uint32_t table;
	bool wants_checkpoint; /* Once the barrier opens, the reply waits for a checkpoint too. */
	uint64_t since_ns;
	uint64_t deadline_ns;
};
TAILQ_HEAD(ps_waiters, ps_waiter);

struct ps_barrier {
	struct ps_waiters waiters;
	uint32_t arrived;
	uint32_t calls; /* How many calls the first caller said it needs, or 0 for the default. */
	uint64_t warn_at_ns;
	uint64_t deadline_ns;         /* No waiter's deadline is earlier. */
	uint64_t passed;              /* How often it has opened. */
	uint64_t passed_before;       /* Under earlier schedulers. */
	uint64_t checkpointed_before; /* The last of those times that has ended in a checkpoint. */
};

struct ps_registered_table {
	struct ps_table_spec spec;
	uint32_t id;
	char owner[PS_NAME_SIZE]; /* Who defined it, for errors. */
	uint32_t hosts_to_answer;
	uint32_t refusals;
	bool is_made_somewhere;
	bool restored;
	bool requested; /* The hosts have been told to make it. Until then it has no id. */
	bool unopened;  /* It was loaded only so that a checkpoint would include it. */
	bool withdrawn; /* It was dropped, or some host could not make it, so its name is free again. */
	int status;
	char *why;
	uint64_t round; /* During a checkpoint's pause: the latest sync round that a worker has announced. */
};

struct ps_registry {
	struct ps_registered_table **tables; /* By id. */
	uint32_t count;
	uint32_t concluded; /* Every host has answered for the tables with ids below this. */
	uint32_t names;     /* Tables ever added, including withdrawn ones and those not yet requested. */
	void *by_name;      /* A tsearch() tree. */
	struct ps_waiters waiters;
	uint32_t restoring;
	uint32_t dropping;
	uint64_t disk_busy_ns; /* When the hosts were last seen restoring or writing a checkpoint. */
	bool has_sync;
};

enum ps_checkpoint_phase {
	PS_CHECKPOINT_IDLE,
	PS_CHECKPOINT_PREPARING,
	PS_CHECKPOINT_WAITING,
	PS_CHECKPOINT_COLLECTING,
	PS_CHECKPOINT_HOLDING,
	PS_CHECKPOINT_ADVANCING,
	PS_CHECKPOINT_CUTTING,
	PS_CHECKPOINT_WRITING,
	PS_CHECKPOINT_COMMITTING,
	PS_CHECKPOINT_DISCARDING,
};

struct ps_pause {
	uint32_t order;        /* The id of the latest HOLD or ADVANCE, which answers repeat. */
	uint32_t hold_order;   /* That of the latest HOLD. */
	bool has_sync;         /* Whether the job had a sync table when the workers were first asked. */
	bool is_free_running;  /* It has none, and its workers' steps are too far apart to stop them at one. */
	uint64_t collected_ns; /* When COLLECTING stops waiting for attached state. */
	uint64_t step;
	struct ps_bytes new_rounds; /* struct ps_round, for the next ADVANCE. */
	uint64_t limit_ns;          /* How long workers that have stopped may wait for the others. */
	uint64_t end_ns;            /* When that wait is over; TIL_NEVER until one has stopped. */
	uint64_t retry_ns;
	char delay[TIL_ERROR_MAX]; /* As ps_pause_delay() last gave it. */
};

struct ps_checkpointer {
	enum ps_checkpoint_phase phase;
	uint32_t attempt;
	uint32_t last_attempt; /* The attempt after which the job stops, once SIGTERM has come; else 0. */
	uint32_t awaited_count;
	uint32_t writers;
	struct ps_pause pause;
	uint64_t began_ns;
	uint64_t cut_ns;
	uint64_t saved_ns;     /* The cut of the newest checkpoint that was written, or else the job's start. */
	uint64_t last_number;  /* The checkpoint that was last cut or restored, if it is on disk; else 0. */
	uint64_t saved_number; /* The newest checkpoint on disk, or 0. */
	uint64_t deadline_ns;
	uint64_t timer_ns;
	bool unsaved;        /* A worker has changed a table since the last cut, or that checkpoint has failed. */
	bool unsaved_at_cut; /* What @unsaved was at this attempt's cut. */
	bool is_final;       /* This attempt began after the last worker had left. */
	bool stopped_well;   /* SIGTERM has stopped the job, with a checkpoint if it keeps any. */
	bool has_states;     /* Some worker has attached state, so there is something to save even with no table. */
	bool has_restored_states;
	uint64_t most_state_bytes; /* The largest that a worker has sent. */
	bool has_promoted;         /* A shard has changed its primary since the last cut. */
	bool repeats;              /* This attempt lost a server, so its callers wait for another. */
	bool given_up;
	int status; /* With @cause, why it was given up. */
	char cause[TIL_ERROR_MAX];
	struct ps_checkpoint_stats stats;
	bool stuck; /* It was given up a whole timeout ago, and a host or the disk is still busy with it. */
	struct ps_waiters waiters;
	struct ps_waiters next_waiters; /* Requests that came after the cut, and so need the next checkpoint. */
};

enum ps_serving_phase {
	PS_SERVING_IDLE,
	PS_SERVING_LOOKING,
	PS_SERVING_LOADING,
	PS_SERVING_SWITCHING
};

struct ps_served_checkpoint {
	uint64_t number; /* 0 for none. */
	uint64_t step;
	struct ps_served_table *tables; /* In the order of their names. */
	uint32_t table_count;
	uint32_t next_id; /* Ids are never reused, because a reader may still hold an old one. */
};

/* The state of a job that serves checkpoints. */
struct ps_serving {
	enum ps_serving_phase phase;
	struct ps_follower follower; /* The disk job's, while one runs. */
	struct ps_served_checkpoint served;
	struct ps_served_checkpoint next;
	uint32_t version;
	uint32_t awaited_count;
	uint64_t look_at_ns;
	uint64_t look_began_ns;
	uint64_t known_ns; /* When the latest look that has ended began. */
	bool has_looked;
	bool found_none;         /* The latest look found nothing new. */
	bool is_unreadable;      /* The latest look failed. */
	char why[TIL_ERROR_MAX]; /* Why a host could not load the next checkpoint, or "". */
};

/* What the scheduler knows of a shard besides its entry in the map. */
struct ps_shard_watch {
	bool is_prepared;  /* Its PREPARING backup or successor has said so. */
	uint64_t began_ns; /* When that one was chosen, or a handover began. */
	struct ps_outage log_outage;
	struct ps_outage successor_outage;
	struct ps_outage primary_outage; /* As any workers report it. */
};

/* The state of a job with replicas. */
struct ps_replication {
	struct ps_shard_watch *shards;
	struct ps_policy_host *hosts; /* Room for the policy's view of the servers. */
	uint32_t workers_epoch;       /* Of the last map that went to workers and readers. */
	uint32_t hosts_epoch;
	uint32_t unconfirmed_epoch; /* Servers get no map until a worker has confirmed this one; or 0. */
	uint64_t next_probe_ns;
	bool is_uneven;       /* A server has joined or is drained, and the work has not been evened out since. */
	uint64_t even_out_ns; /* That waits until then, after a backup has failed. */
	bool has_warned;      /* Of a machine whose loss the job cannot survive. */
};

/* Who has joined so far, while the job is in PS_JOB_GATHERING. */
struct ps_gathering {
	uint32_t workers; /* Logical ones. */
	uint32_t servers;
	uint32_t workers_lost; /* They failed, and an elastic job does not wait for them. */
	uint64_t next_check_ns;
	/* By the rank that the node asked for. */
	struct ps_control_peer *worker_asking[PS_MAX_WORKERS];
	struct ps_control_peer *server_asking[PS_MAX_SERVERS];
	bool is_lost[PS_MAX_WORKERS];
};

enum ps_job_phase {
	PS_JOB_GATHERING,
	PS_JOB_RESTORING,
	PS_JOB_STARTING,
	PS_JOB_RECOVERING, /* In place of the last two, in a scheduler that has been started again. */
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

	TAILQ_HEAD(ps_peers, ps_control_peer) peers;
	TAILQ_HEAD(, ps_control_peer) pending; /* Peers that have new output, or are to be closed. */
	struct ps_control_peer *local; /* The process that the scheduler runs in, or NULL once that has closed. */
	bool has_had_local;
	char local_name[PS_NAME_SIZE];
	char address[PS_ADDRESS_SIZE];
	char translation[PS_TRANSLATION_SIZE]; /* As in ps_membership. */

	uint32_t worker_count;
	uint32_t worker_capacity;
	uint32_t workers_present;
	uint32_t workers_admitted; /* Those present, and those that are still opening their ports. */
	uint32_t workers_left;
	struct ps_partition_map *map;
	uint32_t host_count; /* With replicas some of these ranks may be vacant. */
	uint32_t host_capacity;
	uint32_t unstarted;
	struct ps_worker_slot *workers;
	struct ps_control_peer **servers;
	struct ps_reader_slot *readers; /* config.max_readers of them, once the first has come. */

	bool one_machine;
	bool one_host;

	struct ps_gathering gathering;
	struct ps_barrier barriers[PS_ALL_ROLES + 1]; /* By the set of roles. */
	struct ps_registry registry;
	struct ps_checkpointer checkpointer;
	struct ps_serving serving;
	struct ps_replication replication;
	struct ps_recovery *recovery; /* NULL unless it has been started again. */
	bool has_deferred_stop;
	bool has_resigned; /* Its phase is PS_JOB_FAILED, but the job goes on without it. */
	struct ps_checkpoint_summary restored;
	struct ps_disk_job disk;
	bool disk_wanted;
};

static inline bool ps_peer_is_reader(const struct ps_control_peer *peer)
{
	return peer->hello.roles == TIL_PS_READER;
}

/* A server that is still opening its port is sent nothing that hosts must answer. */
static inline bool ps_peer_is_host(const struct ps_control_peer *peer)
{
	return peer->host >= 0 && peer->started;
}

/* Whether a server has missed over half of the probes that it may miss. */
static inline bool ps_peer_is_silent(const struct ps_control_peer *peer)
{
	return peer->missed_probes > (PS_HEARTBEATS_PER_TIMEOUT + 1) / 2;
}

static inline bool ps_has_replicas(const struct ps_scheduler *scheduler)
{
	return scheduler->config.replicas > 1;
}

static inline bool ps_is_replicated_server(const struct ps_scheduler *scheduler, const struct ps_control_hello *hello)
{
	return ps_has_replicas(scheduler) && hello->roles == TIL_PS_SERVER;
}

static inline bool ps_shares_machine(const struct ps_control_hello *one, const struct ps_control_hello *other)
{
	return !strcmp(one->machine, other->machine);
}

static inline bool ps_shares_host(const struct ps_control_hello *one, const struct ps_control_hello *other)
{
	return ps_shares_machine(one, other) && one->network == other->network;
}

static inline bool ps_serves_checkpoints(const struct ps_scheduler *scheduler)
{
	return *scheduler->config.served_dir;
}

/* Readers are not among the nodes. */
#define PS_FOREACH_NODE(peer, scheduler)                                                                               \
	TAILQ_FOREACH (peer, &(scheduler)->peers, link)                                                                \
		if ((peer)->admitted && !ps_peer_is_reader(peer))

/* Whether the job can go on without this node: for a server, if its shards have backups. */
static inline bool ps_peer_is_expendable(const struct ps_scheduler *scheduler, const struct ps_control_peer *peer)
{
	return ps_peer_is_reader(peer) || ps_is_replicated_server(scheduler, &peer->hello) ||
	       (scheduler->config.elastic && scheduler->config.servers && peer->hello.roles == TIL_PS_WORKER &&
	        peer != scheduler->local);
}

#endif
