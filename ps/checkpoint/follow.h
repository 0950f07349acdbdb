/* Chooses which checkpoint of a folder to serve, while a training job adds and removes them. It only reads. */
#ifndef PS_FOLLOW_H
#define PS_FOLLOW_H

#include "checkpoint.h"

/* One state of one checkpoint. The fingerprint changes when any of its files is added, removed or written. */
struct ps_checkpoint_identity {
	uint64_t number;
	uint64_t fingerprint;
};

/* Start it at zero. One thread at a time may use it. */
struct ps_follower {
	struct ps_checkpoint_identity served;
	struct ps_checkpoint_identity offered; /* The latest that ps_follower_look() returned. */
	struct ps_skipped_checkpoint *skipped; /* A list. */
	uint64_t skipped_total;                /* How many warnings it has logged. */
};

/*
 * Describe the newest checkpoint that is not known to be unusable. Returns 1, or 0 if there is none or that one is
 * served already. Of the summary, only the number, the step and the tables are filled in.
 */
int ps_follower_look(struct ps_follower *follower, const char *dir, struct ps_checkpoint_summary *summary);
/* The offered checkpoint is now served. */
void ps_follower_accept(struct ps_follower *follower);
/* It could not be loaded. The next look logs @why, unless the checkpoint has gone, and passes over it. */
void ps_follower_skip(struct ps_follower *follower, const char *why);
void ps_follower_free(struct ps_follower *follower);

#endif
