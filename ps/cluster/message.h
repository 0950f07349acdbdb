/* The control protocol: what nodes and the scheduler say to each other over TCP. All numbers are little-endian. */
#ifndef PS_CLUSTER_MESSAGE_H
#define PS_CLUSTER_MESSAGE_H

#include "cluster/member/member.h"
#include "protocol/nanoseconds.h"
#include <tillite/ps_checkpoint.h>

/* The header, HELLO's first two fields and REFUSED never change, so that any two releases can refuse by name. */
#define PS_CONTROL_MAGIC 0x434c4954u /* "TILC" */
#define PS_CONTROL_VERSION 3u
#define PS_HEADER_BYTES 32u

#define PS_MAX_SHORT_BODY 8192u
#define PS_MAX_MAIL (1u << 30)
#define PS_MAX_WORKERS 8192u
#define PS_MAX_SERVERS 4096u
#define PS_MAX_READERS 4096u
#define PS_NAME_SIZE 96
#define PS_PATH_SIZE 4096
#define PS_ADDRESS_SIZE 48
#define PS_ANY_RANK UINT32_MAX
/* A timeout counts missed heartbeats, not time, so a process that was itself suspended blames nobody on waking. */
#define PS_HEARTBEATS_PER_TIMEOUT 5u

/* How a node was lost, in the same words whether the scheduler or a member notices. Each follows the node's name. */
#define PS_LOST_CRASHED "died: it was killed or it crashed"
#define PS_LOST_EXITED "exited with status %d without calling til_ps_close()"
#define PS_LOST_SILENT "has been silent for %.3g s (%s): it is stopped, or its host is down or unreachable"

#define PS_ONE_ROLE_WITH_REPLICAS                                                                                      \
	"with `replicas` = 2 a process has one role, as a lost server must take no other node with it; start the "     \
	"scheduler, each server and each worker apart"

/* Each comment lists the fields in use. A request has an id, and gets one REPLY with the same. */
enum ps_message_type {
	/* From a node. */
	PS_HELLO = 1,       /* id: the magic; number: the version; body: ps_control_hello */
	PS_REFUSED,         /* To a node. status (-EAGAIN: try again); body: why */
	PS_HEARTBEAT,       /* Both ways. id: 1 from the scheduler for a probe, which is answered at once */
	PS_LOGICAL_WORKERS, /* number: how many of the job's `workers` the process counts as */
	PS_START,           /* body: its endpoint address; status: 1 if it has no network port */
	PS_LEAVE,           /* A request. */
	PS_GOODBYE,         /* The connection is about to close, on purpose. */
	PS_EXITING,         /* A request. status: the exit status. Passed on if the scheduler goes with the process. */
	PS_FAIL,       /* The sender cannot go on. status: 1 if it aborts the job, even an elastic one; body: why */
	PS_DROP,       /* From a host of an elastic job. rank: a worker whose data connection has broken; body: why */
	PS_BARRIER,    /* A request. role: the set; rank: the calls; number: the timeout; status: 1 to checkpoint */
	PS_WITHDRAW,   /* id: a barrier that is no longer waited for */
	PS_MAIL,       /* Both ways. role, rank: the addressee; body */
	PS_OPEN_TABLE, /* A request. body: the spec. The reply's number is the table's id. */
	PS_TABLE_MADE, /* number: the table; status; body: why */
	PS_ASK_TO_DROP_TABLE, /* A request. number: the table */
	PS_TABLE_DROPPED,     /* number: the table */
	PS_PRESENCE_SEEN,     /* role; rank */
	PS_CHECKPOINT,        /* A request. */
	PS_HELD,              /* id: the latest order; number: the step; body: struct ps_round[] */
	PS_REACHED,           /* id: the latest order; number: the step; status: 1 after changes; body: the position */
	PS_CUT_DONE,          /* status; body: why */
	PS_WRITTEN,           /* status; body: each shard's receipt ("" for another host's), terminated; or why */
	PS_STATE,             /* body: what the worker has attached. It counts once STATE_STEP has come. */
	PS_STATE_STEP,        /* number: that state's step; status: 1 if no next step is coming; body: the position */
	PS_GET_STATE,         /* A request. The reply's body is the state, and its number the rank that saved it. */
	PS_GET_SEED,          /* A request. body: a table's name. The reply's status is 1 if its number is the seed. */
	PS_FIND_TABLE, /* A reader's request. body: the name. The reply has the table's id, and its spec as the body. */
	PS_LOAD_DONE,  /* Answers LOAD and SWITCH. status; body: why */
	PS_MAP_SEEN,   /* number: the map's epoch */
	PS_SHARD_REPORT, /* rank: the shard; number: the copy's epoch; status: a ps_shard_report; body: why */
	/* In place of HELLO, and with its fields. rank: a server; role: as in the last REPLY, or 0 at first */
	PS_DRAIN,

	/* From the scheduler. */
	PS_ACCEPTED,   /* number: the time between heartbeats; status: `replicas`; body: the name of the scheduler's
	                  process */
	PS_WELCOME,    /* body: ps_control_welcome, then the partition map */
	PS_MAP,        /* rank: how many hosts; id: 1 for MAP_SEEN; body: a ps_host each, then the partition map */
	PS_REPLY,      /* id; status; number; body: why */
	PS_NOTICE,     /* body: a warning for the log */
	PS_FAILED,     /* status; body: why */
	PS_END,        /* Every worker has left. */
	PS_PRESENCE,   /* role; rank; number: a ps_presence; status: the incarnation; id: 1 for PRESENCE_SEEN */
	PS_MAKE_TABLE, /* number: the table; status: 1 to restore it; body: the spec */
	PS_HOLD,       /* id: numbers this order */
	PS_ADVANCE,    /* id: numbers this order; number: the step; body: struct ps_round[] */
	PS_CUT, /* number: the checkpoint; rank: it holds the tables with ids below this; id: number - parent, or 0 */
	PS_RELEASE,
	PS_DROP_TABLE, /* number: the table; status: 1 if a worker asked, and waits for TABLE_DROPPED */
	PS_LOAD,       /* number: a checkpoint to serve; id: its version; rank: its tables; body: ps_served_table[] */
	PS_SWITCH,     /* status: 1 to serve the checkpoint that was loaded, 0 to discard it */

	/*
	 * With replicas, so that the job outlives its scheduler. After an accepted REJOIN a node sends its view: its
	 * WELCOME, its START, and what it has of MAP, PRESENCE (id: 1 if the rank's initial worker has left),
	 * MAKE_TABLE (id: its ps_table_progress) and KEPT messages.
	 */
	PS_REJOIN,   /* As HELLO, with the data token after the body. rank; status: the incarnation */
	PS_VIEW_END, /* number: its tables' ids are below this; status: 1 if one is sync; body: ps_barrier_counts */
	PS_REJOINED, /* To a node, which is a member again. */
	PS_OLD_TASKS_DONE, /* From a host: it has finished what earlier schedulers asked of it. */
	PS_KEPT_STATE,     /* Both ways. rank: a worker; status: its incarnation; body: what it has attached */
	PS_KEPT_POSITION,  /* Both ways. rank and status likewise; number: its step; body: its position */
	/* To a node. role: the set; number: its next barrier; id: a BARRIER to send again with that as its body, or 0
	 */
	PS_BARRIER_NUMBER,
	PS_MESSAGE_TYPES
};

/* How far a host has got with a table. */
enum ps_table_progress {
	PS_TABLE_IS_MADE = 1,
	PS_TABLE_IS_REFUSED = 2,
	PS_TABLE_TO_DROP = 4,
	PS_TABLE_IS_DROPPED = 8
};

struct ps_known_table {
	struct ps_table_spec spec;
	bool restores;
	unsigned progress; /* A set of enum ps_table_progress. */
};

/* With replicas, the barriers of each set of roles are numbered from 1. */
struct ps_barrier_counts {
	uint64_t passed[PS_ALL_ROLES + 1];
	uint64_t checkpointed; /* The latest barrier of the workers whose checkpoint was written. */
};

struct ps_message {
	uint32_t type;
	uint32_t id;
	int32_t status;
	uint32_t role;
	uint32_t rank;
	uint64_t number;
	const void *body;
	size_t bytes;
};

/* A queue of bytes. Once memory has run out it stays `broken`, and its connection is given up. */
struct ps_bytes {
	uint8_t *data;
	size_t begin;
	size_t end;
	size_t capacity;
	bool broken;
	void (*on_append)(struct ps_bytes *buffer); /* Or NULL. */
};

static inline size_t ps_bytes_size(const struct ps_bytes *buffer)
{
	return buffer->end - buffer->begin;
}

void ps_bytes_append(struct ps_bytes *buffer, const void *data, size_t bytes);
/* Remove @bytes from the front. This invalidates any message that ps_message_peek() has returned. */
void ps_bytes_consume(struct ps_bytes *buffer, size_t bytes);
void ps_bytes_free(struct ps_bytes *buffer);

void ps_message_put(struct ps_bytes *out, const struct ps_message *message);
void ps_message_put_text(struct ps_bytes *out, struct ps_message message, const char *text);
/* Append a message with @body as its body, and free @body. */
void ps_message_put_body(struct ps_bytes *out, struct ps_message message, struct ps_bytes *body);
/* Read the first message of @in without consuming it. Returns 1, 0 if it is incomplete, or -EPROTO if it is invalid. */
int ps_message_peek(const struct ps_bytes *in, size_t max_body, struct ps_message *message);
/* Copy the body to @text with control characters replaced by spaces, truncated to @size. */
const char *ps_message_text(const struct ps_message *message, char *text, size_t size);

/* Bodies */

struct ps_checkpoint_policy {
	char dir[PS_PATH_SIZE]; /* Absolute, or "" for no checkpoints. */
	uint64_t every_ns;      /* 0 for no timer. */
	uint64_t timeout_ns;
	uint32_t keep;
	bool incremental;
};

struct ps_control_hello {
	char token[256];
	char hostname[48];
	char machine[48]; /* The kernel's boot id. */
	uint64_t network; /* The network namespace. */
	/* The IP addresses of this connection as the sender sees them, or "" on loopback. */
	char from_address[PS_ADDRESS_SIZE], to_address[PS_ADDRESS_SIZE];
	uint32_t pid;
	uint32_t roles;
	uint32_t rank;    /* Or PS_ANY_RANK. */
	uint32_t workers; /* The job's shape as this process was told it, or PS_ANY_RANK. */
	uint32_t servers;
	uint32_t lcores;
	uint32_t replicas; /* Or 0 if it was not told. */
	uint64_t join_timeout_ns;
	bool serves_checkpoints;
	struct ps_checkpoint_policy checkpoints;
};

struct ps_control_welcome {
	struct ps_membership membership; /* Its restored_position is not sent; see `position`. */
	char scheduler_name[PS_NAME_SIZE];
	char scheduler_address[PS_ADDRESS_SIZE]; /* The IP address at which other hosts reach it, or "". */
	char checkpoint_dir[PS_PATH_SIZE];
	bool one_machine; /* All nodes share a kernel, even if not a network namespace. */
	uint8_t position[TIL_PS_POSITION_MAX];
};

/* One function both encodes and decodes each body. It appends to `out` or, if that is NULL, reads from `next`. */
struct ps_codec {
	struct ps_bytes *out;
	const uint8_t *next;
	size_t left;
	bool bad;
};

static inline struct ps_codec ps_codec_reading(const struct ps_message *message)
{
	return (struct ps_codec){.next = message->body, .left = message->bytes};
}

/* Each returns false if the input was too short or invalid. */
bool ps_code_hello(struct ps_codec *codec, struct ps_control_hello *hello);
bool ps_code_welcome(struct ps_codec *codec, struct ps_control_welcome *welcome);
bool ps_code_host(struct ps_codec *codec, struct ps_host *host);
/* Reading allocates *@map, which is NULL after a failure. Every place in it must be on one of @host_count hosts. */
bool ps_code_map(struct ps_codec *codec, struct ps_partition_map **map, uint32_t host_count);
bool ps_code_spec(struct ps_codec *codec, struct ps_table_spec *spec);
bool ps_code_served_table(struct ps_codec *codec, struct ps_served_table *table);

#endif
