/* The shard under test: alone, or with a backup whose log goes through memory. */
#ifndef FUZZ_COPIES_H
#define FUZZ_COPIES_H

#include "server/shard.h"

struct copies {
	struct ps_transport transport; /* The primary's way to the backup. */
	struct ps_shard *primary;
	struct ps_shard *backup; /* Or NULL. */
	struct ps_shard_options options;
	struct ps_partition partition;
	uint64_t now_ns;
	bool is_damaged;    /* The log has been tampered with, so the backup may fail, and must not take over. */
	uint64_t damage_at; /* The byte of the next WRITE to change, and the bits of it; none if those are 0. */
	uint8_t damage;

	struct ps_channel sending, receiving;
	struct ps_connect how;
	struct ps_accepted accepted;
	bool is_announced;
	bool is_open;
	void *cookie;
};

void copies_create(struct copies *copies, const struct ps_shard_options *options, bool has_backup);
void copies_destroy(struct copies *copies);
/* One pass of both. The backup's confirmations reach the primary before the next. */
void copies_work(struct copies *copies);
void copies_add_table(struct copies *copies, uint32_t id, const struct ps_table_spec *spec);
/* If the backup may take over, destroy the primary and start to fill a new backup. Returns whether it did. */
bool copies_fail_over(struct copies *copies);

#endif
