/*
 * The messages between a worker and a shard. Every field is little-endian, and so is every value.
 *
 * Each SEND starts with a header, then the extensions that its flags and operation call for, in the order window,
 * collective, parts, and in a job with replicas a request's 64-bit serial number. A request's body follows in the same
 * SEND or, with PS_FLAG_STREAMED, in RDMA WRITEs to the connection's sink, whose addresses count from the start of the
 * body. Requests on a connection never interleave. An answer is one PS_OP_REPLY, after WRITEs into the request's window
 * if it named one. A reply's body that outgrows its SEND goes on in PS_OP_MORE messages. A SEND of one packet may
 * bundle several messages, end to end.
 */
#ifndef PS_MESSAGE_H
#define PS_MESSAGE_H

#include <stdint.h>
#include <tillite/ps_call.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "messages are laid out as a little-endian CPU holds them");

#define PS_MAGIC 0xb5
#define PS_PROTOCOL_VERSION 4
#define PS_TOKEN_BYTES 16
#define PS_MAX_TABLES 65536u
#define PS_MAX_IDS (UINT32_C(1) << 28)
#define PS_LIST_IDS 960u /* The most in a reply to PS_OP_LIST, which then fits one SEND. */
#define PS_MAX_MESSAGE_BYTES (UINT64_C(1) << 40)

enum ps_op {
	PS_OP_DENSE = 1,      /* target: the table. Body: the shard's share of the values. */
	PS_OP_ROWS = 2,       /* target: the table; count: ids. Body: ids to pull, or batches of ids and their rows. */
	PS_OP_RATE = 3,       /* target: the table; count: the learning rate's bits, as a double. */
	PS_OP_COLLECTIVE = 4, /* target: its number in its group. Body: this party's values within the share. */
	PS_OP_CALL = 5,       /* target: the service. Body: the parts, joined. */
	PS_OP_PUT = 6,        /* A named tensor. target: its receiver. Parts: the name, the bytes. */
	PS_OP_TAKE = 7,       /* target: its sender, as in the reply; count: nanoseconds to wait. Parts: the name. */
	PS_OP_READ = 16,      /* As a pull of PS_OP_ROWS, but it changes nothing in the table. */
	PS_OP_DELETE = 17,    /* target: the table; count: ids. Body: the ids. */
	PS_OP_COUNT = 18,     /* target: the table. Reply: its number of rows, in 8 bytes. */
	PS_OP_LIST = 19,      /* target: the table; count: a cursor (see ps_sparse_list()). Reply: the next, and ids. */
	PS_OP_IMPORT = 20,    /* target: the table; count: items. Body: ps_import_prefix, any ids, each column. */
	PS_OP_FORGET = 21,    /* See struct ps_forget_message. */
	PS_OP_LEAVE = 22,     /* With replicas: the worker has finished, and has no scheduler to tell. No reply. */
	PS_OP_REPLY = 0x80,   /* If status is not 0, the body is an error message. */
	PS_OP_MORE = 0x81,    /* count: the offset in the reply's body. */
	PS_OP_WAITING = 0x82, /* A progress report; the reply is still to come. Body: text on what it waits for. */
	PS_OP_PAUSE = 0x83,   /* count: 1 to send nothing more on this connection, as the backup lags; 0 to go on. */
};

/* Targets of PS_OP_TAKE. The second receives nothing: it fails the receives from anyone that wait for the name. */
#define PS_FROM_ANYONE UINT32_MAX
#define PS_FROM_NOBODY (UINT32_MAX - 1)

enum ps_flags {
	PS_FLAG_PUSH = TIL_PS_PUSH,
	PS_FLAG_PULL = TIL_PS_PULL,
	PS_FLAG_SET = TIL_PS_SET,
	PS_FLAG_STREAMED = 1 << 3,
	PS_FLAG_WINDOW = 1 << 4,
	PS_FLAG_PARTS = 1 << 5,
	/* In a reply to a newcomer: the table stood at `round` when it was pulled (sync) or first pushed to (stale). */
	PS_FLAG_ROUND = 1 << 6,
	PS_FLAG_AFTER_PUSH = 1 << 7, /* In a pull of rows: it is the second half of a push-pull. */
};

#define PS_FLAG_OPERATION (PS_FLAG_PUSH | PS_FLAG_PULL | PS_FLAG_SET)

struct ps_import_prefix {
	uint64_t first_item; /* In the whole of a dense table. */
	uint64_t steps;      /* Unless 0, the count of steps for a table that has taken none. */
};

enum {
	PS_SUBREQUEST_INDEX_BITS = 24,
	PS_SUBREQUEST_INDEX_MASK = (1 << PS_SUBREQUEST_INDEX_BITS) - 1
};

struct ps_header {
	uint8_t magic;
	uint8_t op;
	uint8_t flags;
	union {
		uint8_t status; /* In a reply: 0, or a Linux errno. ECONNABORTED fails the job. */
		/* In an observer's pull, unless 0: wait up to 2^this ns for the table to complete `round` rounds. */
		uint8_t wait_log2_ns;
	};
	uint32_t target;
	uint32_t round; /* The worker's earlier pushes to the table, plus the round at which a newcomer began. */
	/*
	 * The subrequest's id, which replies repeat. Its low 24 bits are never all zero, or Wireshark would take the
	 * message for RPC over RDMA.
	 */
	uint32_t request;
	uint64_t bytes; /* The size of the whole body. */
	uint64_t count;
};

/* With replicas: a kept answer has arrived. It is a SEND of its own, may come at any time, and has no reply. */
struct ps_forget_message {
	struct ps_header header;
	uint64_t serial;
};

struct ps_window_extension {
	uint64_t address;
	uint32_t rkey;
	uint32_t unused;
};

enum ps_collective_kind {
	PS_ALLREDUCE,
	PS_BROADCAST,
	PS_ALLGATHER,
	PS_REDUCE,
	PS_REDUCE_SCATTER,
	PS_GATHER,
	PS_SCATTER,
	PS_ALLTOALL,
	PS_GROUP_BARRIER,
	PS_PAIR /* What one member sends to one other in a gather, scatter or all-to-all. */
};

/* A collective as its caller describes it. It must be the same on every member. */
struct ps_collective_call {
	uint64_t
	        length; /* Of the largest buffer: in elements if it reduces, otherwise in bytes. 0 for an all-to-all. */
	uint8_t kind;
	uint8_t type;
	uint8_t reduction;
	uint8_t unused;
	uint32_t root; /* Its rank in the job. */
};

/* Why a collective cannot finish. */
enum ps_loss {
	PS_NOT_LOST,
	PS_LOST_BY_LEAVING,
	PS_LOST_BY_DEATH
};

/*
 * One party's request for a shard's share of a collective. The shard reduces the parties' bodies or, if the call does
 * not reduce, puts them side by side. It answers each party with a range of the result.
 */
struct ps_collective_extension {
	struct ps_collective_call call;
	uint64_t group; /* 0 for all workers. The group, `part` and the header's target identify the share. */
	uint64_t share_bytes;
	uint64_t body_at;
	uint64_t reply_at;
	uint64_t reply_bytes;
	uint32_t part;    /* 0, except for pairs and for the rounds that set a group up. */
	uint32_t divisor; /* Of a reduction's result. */
	uint16_t parties;
	uint16_t party;
	/* An enum ps_loss. Unless 0, the request only fails the share, because worker `count` of the header is lost. */
	uint8_t cancels;
	uint8_t unused[3];
};

struct ps_parts_extension {
	uint64_t bytes[TIL_PS_MAX_PARTS];
};

/* The private data of a connection request. That of a rejection is an error message. */
struct ps_hello {
	uint8_t magic;
	uint8_t version;
	uint8_t urgent;
	uint8_t is_log; /* It comes from a primary to its backup, and has no rank. */
	uint32_t rank;
	uint8_t token[PS_TOKEN_BYTES];
	uint32_t incarnation; /* Tells the worker from earlier ones of its rank, which may only have been paused. */
	uint32_t shard;
	uint32_t epoch; /* Names the copy of the shard; see partition.h. */
};

/* The private data with which a shard accepts a connection. */
struct ps_welcome {
	uint8_t magic;
	uint8_t version;
	uint16_t credits; /* How many may be unacknowledged; outbox.h says what each message costs. */
	uint32_t sink_rkey;
};

/* The service of lcore @index of a process that has @count. The connection manager gives it to `service % count`. */
static inline uint16_t ps_service(uint32_t index, uint32_t count)
{
	enum {
		FIRST_SERVICE = 20000
	};

	return (uint16_t)((FIRST_SERVICE + count - 1) / count * count + index);
}

#endif
