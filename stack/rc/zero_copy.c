/* Payloads that the device reads where they lie, and the fan-out regions that keep their CRCs. */
#include "rc/qp.h"
#include "wire/crc_shift.h"
#include <errno.h>
#include <tillite/fanout.h>

enum {
	MTU_COUNT = 3 /* The path MTUs whose payloads are large enough to stay in place. */
};

_Static_assert(TIL_FANOUT_BLOCK == TIL_MAX_PATH_MTU && TIL_FANOUT_BLOCK >> (MTU_COUNT - 1) == TIL_ZERO_COPY_MIN,
               "a block is one payload at the largest path MTU, and four at the smallest");

/* Peers may have different path MTUs, so there is room for the CRCs of a block, of its halves and of its quarters. */
struct block_crcs {
	uint32_t known; /* A bit for each of @crcs. */
	uint32_t crcs[(1 << MTU_COUNT) - 1];
};

struct til_fanout {
	LIST_ENTRY(til_fanout) sibling;
	uintptr_t address;
	size_t length;
	bool paused;
	/* For each path MTU from the largest down: over a full payload, and over the short one that ends the region. */
	struct crc_shift shifts[MTU_COUNT][2];
	struct block_crcs blocks[];
};

int til_fanout_create(struct til_stack *stack, const void *address, size_t length, struct til_fanout **created)
{
	uintptr_t start = (uintptr_t)address;
	struct til_fanout *fanout;

	if (!address || !length || length > UINTPTR_MAX - start)
		return til_fail(-EINVAL, "%zu bytes at %p are no range of memory", length, address);
	LIST_FOREACH (fanout, &stack->fanouts, sibling)
		if (start < fanout->address + fanout->length && fanout->address < start + length)
			return til_fail(-EINVAL, "%zu bytes at %p overlap a fan-out region; destroy that one first",
			                length, address);
	fanout = calloc(1, sizeof(*fanout) + (length / TIL_FANOUT_BLOCK + 1) * sizeof(*fanout->blocks));
	if (!fanout)
		return til_fail(-ENOMEM, "no memory for the CRCs of a fan-out region of %zu bytes", length);
	fanout->address = start;
	fanout->length = length;
	for (unsigned halvings = 0; halvings < MTU_COUNT; halvings++) {
		size_t mtu = TIL_FANOUT_BLOCK >> halvings;

		crc_shift_init(&fanout->shifts[halvings][false], mtu);
		crc_shift_init(&fanout->shifts[halvings][true], length % mtu);
	}
	LIST_INSERT_HEAD(&stack->fanouts, fanout, sibling);
	*created = fanout;
	return 0;
}

void til_fanout_destroy(struct til_fanout *fanout)
{
	if (!fanout)
		return;
	LIST_REMOVE(fanout, sibling);
	free(fanout);
}

void til_fanout_invalidate(struct til_fanout *fanout, size_t offset, size_t length)
{
	if (!length || offset >= fanout->length)
		return;

	size_t last = offset + til_min(length, fanout->length - offset) - 1;

	for (size_t block = offset / TIL_FANOUT_BLOCK; block <= last / TIL_FANOUT_BLOCK; block++)
		fanout->blocks[block].known = 0;
}

void til_fanout_pause(struct til_fanout *fanout, bool paused)
{
	fanout->paused = paused;
}

/* The region that holds any of these bytes, or NULL. */
static struct til_fanout *find_fanout(const struct til_stack *stack, uintptr_t payload, uint32_t size)
{
	struct til_fanout *fanout;

	LIST_FOREACH (fanout, &stack->fanouts, sibling)
		if (payload < fanout->address + fanout->length && fanout->address < payload + size)
			break;
	return fanout;
}

/* Whether the payload is one of those that cutting the whole region at the path MTU gives. */
static bool has_slot(const struct til_qp *qp, const struct til_fanout *fanout, uintptr_t payload, uint32_t size)
{
	size_t offset = payload - fanout->address;

	return offset < fanout->length && !(offset & (qp->path_mtu - 1u)) &&
	       size == til_min(fanout->length - offset, qp->path_mtu);
}

static uint32_t read_payload(const struct til_qp *qp, uint32_t crc, const void *payload, uint32_t size)
{
	if (size == qp->path_mtu)
		til_prefetch_following(payload, size);
	return til_crc32(crc, payload, size);
}

/* As read_payload(), but only the first packet to carry the payload reads it. */
static uint32_t join_payload(struct til_qp *qp, struct til_fanout *fanout, uint32_t crc, const void *payload,
                             uint32_t size)
{
	size_t offset = (uintptr_t)payload - fanout->address;
	struct block_crcs *block = &fanout->blocks[offset / TIL_FANOUT_BLOCK];
	unsigned halvings = (unsigned)__builtin_ctz(TIL_FANOUT_BLOCK) - qp->mtu_shift;
	unsigned slot = (1u << halvings) - 1 + (unsigned)(offset % TIL_FANOUT_BLOCK >> qp->mtu_shift);

	if (block->known >> slot & 1) {
		til_counter_add(&qp->counters.tx_crc_reused_bytes, size);
	} else {
		block->crcs[slot] = read_payload(qp, 0, payload, size);
		block->known |= 1u << slot;
	}
	return crc_shift_apply(&fanout->shifts[halvings][size != qp->path_mtu], crc) ^ block->crcs[slot];
}

void til_qp_fill_in_place(struct til_qp *qp, struct til_frame *frame, uint8_t *at, const void *payload, uint32_t size)
{
	struct til_fanout *fanout = find_fanout(qp->stack, (uintptr_t)payload, size);

	if (til_unlikely(fanout && fanout->paused)) {
		til_frame_fill(&qp->headers, frame, at, payload, size);
		return;
	}

	uint32_t crc = til_frame_crc_of_headers(&qp->headers, frame, at);

	if (fanout && has_slot(qp, fanout, (uintptr_t)payload, size))
		crc = join_payload(qp, fanout, crc, payload, size);
	else
		crc = read_payload(qp, crc, payload, size);
	til_frame_attach(frame, at, payload, size);
	til_store32(at, htole32(~crc));
	til_counter_add(&qp->counters.tx_zero_copy_bytes, size);
}
