/**
 * @file Memory that one process offers to others on its host, together with a way to wake its lcore.
 *
 * The owner creates a segment and sends the offer to its peers by any means. A peer that has the same `host` opens it.
 * That works between processes of one user that see each other in /proc. No file is left behind, and the memory stays
 * valid for each process until it closes the segment, even if the owner dies.
 */
#ifndef TILLITE_SEGMENT_H
#define TILLITE_SEGMENT_H

#include <tillite/engine.h>

TIL_BEGIN_DECLS

struct til_segment;

/** It may be sent as bytes. */
struct til_segment_offer {
	uint64_t host; /**< Never 0. Equal for processes of one machine, user, network namespace and PID namespace. */
	uint64_t name;
	int32_t pid;
	int32_t memory;
	int32_t doorbells;
	uint16_t lcore;
	uint16_t lcore_count;
};

/** Make @p bytes of zeroed memory. Peers that open it can wake @p lcore. */
TIL_API int til_segment_create(struct til_lcore *lcore, size_t bytes, struct til_segment_offer *offer,
                               struct til_segment **segment);
/**
 * Map a peer's segment of @p bytes, for the thread that drives @p lcore.
 * @retval -EACCES The owner is gone, has withdrawn the offer, or keeps its descriptors from this process.
 */
TIL_API int til_segment_open(struct til_lcore *lcore, const struct til_segment_offer *offer, size_t bytes,
                             struct til_segment **segment);
/** For the owner, once its peers have opened the segment: free the descriptor that the offer names. */
TIL_API void til_segment_withdraw(struct til_segment *segment);
TIL_API void *til_segment_memory(const struct til_segment *segment);
/** Call it after writing what the owner of an opened segment waits for. No system call unless that lcore sleeps. */
TIL_API void til_segment_wake_owner(struct til_segment *segment);
/** Ignores NULL. */
TIL_API void til_segment_close(struct til_segment *segment);

TIL_END_DECLS

#endif
