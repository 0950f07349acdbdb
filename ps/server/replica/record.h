/*
 * The log that a primary sends to its backup: a stream of transactions, each a 64-bit size and then records. The
 * backup applies only whole transactions. One ends only between two passes of the primary's loop, so the backup always
 * holds a state that the primary has been in. Every record is padded to a multiple of 8 bytes.
 */
#ifndef PS_RECORD_H
#define PS_RECORD_H

#include "store/replica.h"

#include <tillite/ps.h>

/* Each comment gives the record's target, then its body. */
enum ps_record_type {
	PS_RECORD_TABLE,       /* A table: ps_table_record. */
	PS_RECORD_CLOCK,       /* A table: ps_clock_record. */
	PS_RECORD_GRADIENT,    /* A dense table: ps_span_record, ps_update, values in the table's type. */
	PS_RECORD_TOTAL,       /* The same for a sync round's sums, which are in the state type. */
	PS_RECORD_SET,         /* A dense table: ps_span_record, values. */
	PS_RECORD_ITEMS,       /* A dense table: ps_span_record, exported items. */
	PS_RECORD_ROWS,        /* A sparse table: ps_rows_record, ids, exported rows. */
	PS_RECORD_COUNTERS,    /* The same for its admission counters. */
	PS_RECORD_ROUND_IDS,   /* A sparse table: ps_span_record, ids that the closing round has updated. */
	PS_RECORD_PROGRESS,    /* A worker: ps_progress_record, an error's text. */
	PS_RECORD_WORKER_GONE, /* A worker that started the job: an enum ps_peer_state in 8 bytes. */
	/* The next three set or use the backup's latest tensor, which the transaction's later records may refer to. */
	PS_RECORD_TENSOR, /* Nothing: its bytes. */
	PS_RECORD_SENT,   /* The receiver: ps_mailbox_record. The latest tensor joins the mailbox. */
	PS_RECORD_TAKEN,  /* The receiver: ps_mailbox_record. One leaves the mailbox, and becomes the latest. */
};

struct ps_record {
	uint32_t type;
	uint32_t target;
	uint64_t bytes; /* Of the body, without padding. */
};

struct ps_table_record {
	struct ps_store_state store;
	struct ps_update update; /* Of the open round, if it is updating. */
	uint64_t finished;       /* The elements that a dense round has updated. */
	uint32_t slowest;
	int32_t missing;
	uint32_t updating;
	uint32_t round_status;
};

struct ps_clock_record {
	uint32_t rank;
	uint32_t pushes;
	uint32_t incarnation;
	uint32_t is_member;
};

struct ps_span_record {
	uint64_t at;
	uint64_t count;
};

struct ps_rows_record {
	uint32_t id_count;
	uint32_t row_count; /* The first ids have these rows. The rest have none. */
};

struct ps_mailbox_record {
	char name[TIL_PS_NAME_MAX];
	uint64_t sender;
};

enum ps_progress_flags {
	PS_PROGRESS_STEPPED = 1 << 0,      /* It has begun an optimizer step, whose scalars are in `update`. */
	PS_PROGRESS_APPLIED = 1 << 1,      /* All of it has taken effect, so only its answer remains. */
	PS_PROGRESS_NAMES_ROUND = 1 << 2,  /* Its answer has PS_FLAG_ROUND, with `number` as the round. */
	PS_PROGRESS_KEEPS = 1 << 3,        /* Its answer comes from a tensor that is kept for it. */
	PS_PROGRESS_KEEPS_LATEST = 1 << 4, /* Only in the log: that tensor is the latest one. */
};

/* How far one request has come. */
struct ps_progress_record {
	uint64_t serial;
	uint64_t applied; /* The leading bytes of its body that have taken effect; for a deletion, ids. */
	struct ps_update update;
	uint32_t incarnation;
	uint32_t slot;
	uint32_t number; /* A round, or a tensor's sender. */
	uint16_t flags;
	uint16_t status; /* 0, or a positive errno. */
};

static inline uint64_t ps_record_size(uint64_t body_bytes)
{
	return sizeof(struct ps_record) + (body_bytes + 7) / 8 * 8;
}

#endif
