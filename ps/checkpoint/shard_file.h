/* Writing one shard's file of a checkpoint, from a snapshot or from an imported file. */
#ifndef PS_SHARD_FILE_H
#define PS_SHARD_FILE_H

#include "manifest.h"
#include "store/frozen.h"

/* Where one table's part comes from. */
struct ps_part_source {
	const struct ps_table_spec *spec;
	struct ps_part part; /* Without its offsets and checksums. */
	/* Fill @block with the next items, perhaps none. Returns 1, 0 once all have been read, or an error. */
	int (*read)(void *context, struct ps_item_block *block);
	/* Of a delta. */
	void (*read_deleted)(void *context, uint64_t first, size_t count, uint64_t *ids);
	void *context;
};

/* As ps_snapshot_write(). It sorts @sources by name. @cancelled may be NULL. */
int ps_shard_file_write(struct ps_part_source *sources, size_t count, const char *dir, uint64_t number, uint32_t shard,
                        const atomic_bool *cancelled, char **receipt);

#endif
