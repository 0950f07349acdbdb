/* One lcore's packet tap. It always keeps a small ring of recent headers, and copies whole frames for any capture. */
#ifndef TILLITE_INSPECT_TAP_H
#define TILLITE_INSPECT_TAP_H

#include <stdatomic.h>
#include <string.h>
#include <tillite/stack.h>

enum {
	TAP_RECENT_FRAMES = 64,
	TAP_HEADER_BYTES = 80
};

struct inspector;

struct recent_frame {
	_Alignas(32) uint8_t header[TAP_HEADER_BYTES];
	uint64_t time_ns;
	uint16_t length;
	uint16_t external_length;
};

struct tap {
	_Alignas(64) atomic_uint watchers; /* A bit for each capture that wants whole frames. */
	atomic_bool copying;               /* The lcore may be inside a capture's ring. */
	unsigned lcore;
	uint64_t seen;
	uint64_t seen_at_failure;
	struct inspector *inspector;
	_Alignas(64) struct recent_frame recent[TAP_RECENT_FRAMES];
};

void tap_copy_frames(struct tap *tap, const struct til_frame *frames, unsigned n) __attribute__((cold));

/*
 * Show a burst that came from a port or is about to go to one. Only the thread that drives the lcore may call it.
 * Each frame's buffer must hold TAP_HEADER_BYTES, however short the frame.
 */
static inline void tap_frames(struct tap *tap, const struct til_frame *frames, unsigned n, uint64_t now_ns)
{
	uint64_t seen = tap->seen;

	for (unsigned i = 0; i < n; i++) {
		struct recent_frame *recent = &tap->recent[seen++ % TAP_RECENT_FRAMES];

		memcpy(recent->header, frames[i].data, TAP_HEADER_BYTES);
		recent->time_ns = now_ns;
		recent->length = frames[i].length;
		recent->external_length = frames[i].external_length;
	}
	tap->seen = seen;
	if (__builtin_expect(atomic_load_explicit(&tap->watchers, memory_order_relaxed) != 0, 0))
		tap_copy_frames(tap, frames, n);
}

/* A connection of this lcore failed: have the recent headers written as a pcap. Never blocks. */
void tap_connection_failed(struct tap *tap) __attribute__((cold));

#endif
