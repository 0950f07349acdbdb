/*
 * The primary's end of the log: it collects records into transactions, connects to the backup and sends them. The
 * backup applies a transaction before its stack acknowledges the last packet, so the ACK is the confirmation.
 */
#ifndef PS_LOG_H
#define PS_LOG_H

#include "protocol/message.h"
#include "server/replica/record.h"
#include "transport/outbox.h"
#include "transport/redial.h"

#include <sys/queue.h>

struct ps_transaction;

struct ps_log {
	TAILQ_HEAD(, ps_transaction) committed; /* Until they are confirmed, oldest first. */
	struct ps_transaction *unsent;          /* The first of those that is not wholly sent, or NULL. */
	struct ps_transaction *open;            /* Or NULL. */
	TAILQ_HEAD(, ps_transaction) spares;
	uint64_t commits;         /* Transactions are numbered from 1. */
	uint64_t confirmed;       /* The number of the latest that the backup has applied. */
	uint64_t confirmed_ns;    /* When that one was committed. */
	uint64_t committed_bytes; /* The size of the committed list. */
	bool is_closed;           /* For good: it sends and confirms nothing more. */
	bool is_broken;           /* It is closed, and drops its records too. */
	bool is_dialling;
	struct ps_hello hello;
	struct ps_shard_address backup; /* Its transport is NULL until the backup's address is known. */
	struct ps_channel *channel;
	struct ps_outbox outbox;
	uint32_t sink_rkey;
	struct ps_redial redial;
};

/* NULL if out of memory. */
struct ps_log *ps_log_create(const struct ps_hello *hello);
void ps_log_destroy(struct ps_log *log);
void ps_log_break(struct ps_log *log, const char *why);

/* Add a record to the open transaction. Returns its body, valid until the next call, or NULL if the log is broken. */
void *ps_log_append(struct ps_log *log, enum ps_record_type type, uint32_t target, uint64_t bytes);
/* Shorten the record whose @body has just been appended. */
void ps_log_shorten(struct ps_log *log, void *body, uint64_t bytes);
/* Make sure that a transaction is open, even an empty one. Returns the number that it will have. */
uint64_t ps_log_begin(struct ps_log *log);
/* Add the records of @from's open transaction to @log's. If @from is broken, so is @log. */
void ps_log_append_open(struct ps_log *log, const struct ps_log *from);
/* While earlier ones wait for credit, a small transaction stays open and grows. */
bool ps_log_should_commit(const struct ps_log *log);
void ps_log_commit(struct ps_log *log, uint64_t now_ns);

bool ps_log_is_connected(const struct ps_log *log);
/* Connect, or send what credits allow. Returns 0 if it was idle. */
unsigned ps_log_transmit(struct ps_log *log, uint64_t now_ns);
/* Whether to report now that the backup cannot be reached. The cause is in redial.why. */
bool ps_log_must_report(struct ps_log *log, uint64_t now_ns);
uint64_t ps_log_next_deadline(const struct ps_log *log);

uint64_t ps_log_unconfirmed_bytes(const struct ps_log *log);
/* When the oldest transaction that is not confirmed was committed, or 0. */
uint64_t ps_log_oldest_ns(const struct ps_log *log);

#endif
