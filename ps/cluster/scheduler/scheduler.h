/* The scheduler's logic. It does no I/O: bytes and the time go in; bytes, disk jobs and the next deadline come out. */
#ifndef PS_SCHEDULER_H
#define PS_SCHEDULER_H

#include "checkpoint/follow.h"
#include "cluster/message.h"

struct ps_scheduler;
/* One connection, and the node behind it once it has said hello. */
struct ps_control_peer;

struct ps_scheduler_config {
	char token[256];
	uint8_t data_token[PS_TOKEN_BYTES];
	uint32_t workers; /* PS_ANY_RANK: as the first worker says. */
	uint32_t servers;
	uint32_t replicas;
	uint32_t max_workers; /* Of an elastic job; 0 for the default. */
	uint32_t max_readers;
	bool servers_assumed; /* `servers` is 0 only because the worker that hosts the scheduler was not told it. */
	bool elastic;
	uint64_t timeout_ns;
	uint64_t join_timeout_ns;
	uint64_t heartbeat_timeout_ns;
	uint64_t failover_timeout_ns;
	uint64_t slow_warning_ns;
	struct ps_checkpoint_policy checkpoints;
	char served_dir[PS_PATH_SIZE]; /* The folder of a job that serves checkpoints and has no workers; else "". */
};

enum ps_disk_task {
	PS_DISK_FIND_NEWEST,
	PS_DISK_PREPARE,
	PS_DISK_COMMIT,
	PS_DISK_DISCARD,
	PS_DISK_FOLLOW
};

/* A call of checkpoint.h that the scheduler wants made. It does not touch the job until ps_scheduler_disk_done(). */
struct ps_disk_job {
	enum ps_disk_task task;
	const struct ps_checkpoint_policy *policy;
	/* FIND_NEWEST fills it in. PREPARE sets its number, and clears its parent if the checkpoint must be full. */
	struct ps_checkpoint_summary summary;
	struct ps_follower *follower; /* For FOLLOW, which looks in @served_dir and fills in the summary. */
	const char *served_dir;
	char **receipts;
	uint32_t shard_count;
	bool retires_number; /* For DISCARD: a dropped server may still write under this number or an earlier one. */
	int status;
	char why[TIL_ERROR_MAX];
};

/* Any thread may read these with til_counter_read(). */
struct ps_checkpoint_stats {
	uint64_t written;
	uint64_t failed;      /* To be written or, in a job that serves them, to be loaded. */
	uint64_t duration_ns; /* Of the newest that was written. */
	uint64_t age_ns;      /* Since the cut of that one, or else since the job started. */
};

struct ps_scheduler *ps_scheduler_new(const struct ps_scheduler_config *config, uint64_t now_ns);
/* No disk job may be running. */
void ps_scheduler_free(struct ps_scheduler *scheduler);

/*
 * @address is the scheduler's own on this connection, "" on loopback. @connection is the caller's name for it.
 * The first peer must be the scheduler's own process.
 */
struct ps_control_peer *ps_scheduler_accept(struct ps_scheduler *scheduler, const char *address, void *connection);
/* The IP address that the connection comes from, by which address translation is noticed. */
void ps_control_peer_set_source(struct ps_control_peer *peer, const char *address);
void ps_scheduler_receive(struct ps_scheduler *scheduler, struct ps_control_peer *peer, const void *data, size_t bytes,
                          uint64_t now_ns);
/* The connection has closed, for whatever reason. It frees @peer. */
void ps_scheduler_lose(struct ps_scheduler *scheduler, struct ps_control_peer *peer, uint64_t now_ns);
/* Runs the timers. Call it after any of the calls above, and again at the time that it returns. */
uint64_t ps_scheduler_tick(struct ps_scheduler *scheduler, uint64_t now_ns);
/* The process has not run for so long. Call it before passing on anything that has happened meanwhile. */
void ps_scheduler_note_pause(struct ps_scheduler *scheduler, uint64_t paused_ns);

/* Save a checkpoint, if the job keeps any, and then stop it. */
void ps_scheduler_save_and_stop(struct ps_scheduler *scheduler);
/* Whether the job has finished or failed. */
bool ps_scheduler_is_over(const struct ps_scheduler *scheduler);
/* Whether the job has finished, or has been stopped that way without losing its checkpoint. */
bool ps_scheduler_has_ended_well(const struct ps_scheduler *scheduler);
const struct ps_checkpoint_stats *ps_scheduler_checkpoint_stats(const struct ps_scheduler *scheduler);

/* The launcher says that this worker has ended for good. An elastic job stops waiting for it. */
void ps_scheduler_give_up_on(struct ps_scheduler *scheduler, uint32_t rank, uint64_t now_ns);

/* The connection of a peer that has new output or is to be closed, or NULL. Call it until it returns NULL. */
void *ps_scheduler_take_pending(struct ps_scheduler *scheduler);
/* The bytes to send to @peer. The caller consumes what it has sent. */
struct ps_bytes *ps_control_peer_output(struct ps_control_peer *peer);
/* Whether to close the connection, after one more try at sending its output. */
bool ps_control_peer_is_closing(const struct ps_control_peer *peer);

/* The next disk job, or NULL. There is one at a time. */
struct ps_disk_job *ps_scheduler_take_disk_job(struct ps_scheduler *scheduler);
void ps_scheduler_disk_done(struct ps_scheduler *scheduler, uint64_t now_ns);

#endif
