/*
 * What a node of a job with replicas remembers of the job, so that a restarted scheduler can rebuild its state. Most of
 * it is kept as the messages that brought it, and is sent back as such. The member's `lock` guards all of it.
 */
#ifndef PS_MEMBER_VIEW_H
#define PS_MEMBER_VIEW_H

#include "cluster/message.h"

struct ps_known_presence {
	bool is_known;
	bool initial_left; /* The initial worker of this rank has left, and not died. */
	enum ps_presence presence;
	uint32_t incarnation;
};

/* What checkpoints need of a worker: this one, or one that has gone. Each is a whole message, or empty. */
struct ps_known_worker {
	struct ps_bytes state;
	struct ps_bytes position;
};

struct ps_view {
	struct ps_bytes welcome; /* These three are whole messages. */
	struct ps_bytes start;
	struct ps_bytes map;
	struct ps_known_presence *presences; /* Of the workers, and then of the readers. */
	struct ps_known_worker *workers;
	struct ps_bytes tables; /* struct ps_known_table, by id. */
	struct ps_barrier_counts barriers;
	uint32_t table_limit; /* The ids that this node has opened are below it. */
	bool has_opened_sync;
	bool lacks_memory;
};

/* Returns NULL if memory is short. */
struct ps_view *ps_view_new(const struct ps_membership *info, const struct ps_message *welcome);
void ps_view_free(struct ps_view *view, const struct ps_membership *info);
/* Put @message in @place, instead of the one that was there. */
void ps_view_keep(struct ps_view *view, struct ps_bytes *place, const struct ps_message *message);
/* NULL if the scheduler has not named that table. */
struct ps_known_table *ps_view_table(const struct ps_view *view, uint64_t id);
/* Note a MAKE_TABLE or DROP_TABLE that has come. */
void ps_view_note_table(struct ps_view *view, const struct ps_message *order);
/* Append the messages that follow an accepted REJOIN. */
void ps_view_write(const struct ps_view *view, const struct ps_membership *info, struct ps_bytes *out);

#endif
