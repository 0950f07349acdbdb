#include "rc/memory.h"

#include "wire/crc.h"
#include <errno.h>
#include <stdatomic.h>
#include <tillite/prefetch.h>

enum {
	ALL_ACCESS =
	        TIL_ACCESS_LOCAL_WRITE | TIL_ACCESS_REMOTE_WRITE | TIL_ACCESS_REMOTE_READ | TIL_ACCESS_REMOTE_ATOMIC,
};

int til_pd_create(struct til_stack *stack, struct til_pd **created)
{
	struct til_pd *pd = calloc(1, sizeof(*pd));

	if (!pd)
		return til_fail(-ENOMEM, "no memory for a protection domain");
	pd->stack = stack;
	LIST_INSERT_HEAD(&stack->pds, pd, sibling);
	*created = pd;
	return 0;
}

int til_pd_destroy(struct til_pd *pd)
{
	if (!pd)
		return 0;
	if (pd->users)
		return til_fail(-EBUSY, "%zu regions or queues still use the protection domain; destroy them first",
		                pd->users);
	LIST_REMOVE(pd, sibling);
	free(pd);
	return 0;
}

static int add_region(const struct til_region *wanted, struct til_mr **mr)
{
	struct til_stack *stack = wanted->pd->stack;
	struct til_region *region = til_pool_get(&stack->region_pool);
	uint32_t key;

	if (!region)
		return til_fail(-ENOMEM, "no memory for a memory region");
	if (til_table_insert(&stack->regions, region, &stack->random_state, &key)) {
		til_pool_put(&stack->region_pool, region);
		return til_fail(-ENOMEM, "no memory for the table of memory regions");
	}
	*region = *wanted;
	region->mr.lkey = region->mr.rkey = key;
	region->pd->users++;
	*mr = &region->mr;
	return 0;
}

/* memcpy() stores in any order, and may store a byte twice. As a sink, this costs other regions nothing. */
static void write_in_order(void *region, const struct til_payload *payload)
{
	uint8_t *to = til_region_memory(region, payload->address);
	const uint8_t *from = payload->data;
	uint32_t length = payload->length;

	if (!(payload->flags & TIL_PAYLOAD_LAST)) {
		til_copy_stream(to, from, length);
		return;
	}
	uint32_t tail = length >= 8 ? 8 : length >= 4 ? 4 : length >= 2 ? 2 : length, at = length - tail;

	memcpy(to, from, at);
	atomic_thread_fence(memory_order_release);
	/* With a constant size, each of these is one store. */
	if (tail == 8)
		memcpy(to + at, from + at, 8);
	else if (tail == 4)
		memcpy(to + at, from + at, 4);
	else if (tail == 2)
		memcpy(to + at, from + at, 2);
	else if (tail)
		to[at] = from[at];
}

TIL_COLD static int add_ordered_region(struct til_pd *pd, void *address, uint64_t length, unsigned access,
                                       struct til_mr **mr)
{
	if (access & ~(unsigned)(ALL_ACCESS | TIL_ACCESS_ORDERED))
		return til_fail(-EINVAL, "access flags %#x are unknown; use those of enum til_access", access);
	int error = add_region(&(struct til_region){{address, length}, pd, access, write_in_order}, mr);

	if (!error) {
		struct til_region *region = til_container_of(*mr, struct til_region, mr);

		region->context = region;
	}
	return error;
}

int til_mr_register(struct til_pd *pd, void *address, uint64_t length, unsigned access, struct til_mr **mr)
{
	if ((!address && length) || length > UINTPTR_MAX - (uintptr_t)address)
		return til_fail(-EINVAL, "%llu bytes at %p are no range of memory", (unsigned long long)length,
		                address);
	if (til_unlikely(access & ~(unsigned)ALL_ACCESS))
		return add_ordered_region(pd, address, length, access, mr);
	return add_region(&(struct til_region){.mr = {address, length}, .pd = pd, .access = access}, mr);
}

int til_mr_reregister(struct til_mr *mr, struct til_pd *pd, void *address, uint64_t length, unsigned access)
{
	struct til_region *region = til_container_of(mr, struct til_region, mr);
	struct til_mr *checked;

	if (pd->stack != region->pd->stack || !til_region_has_memory(region))
		return til_fail(-EINVAL,
		                "a region cannot move to another stack, and a sink cannot be registered again");
	int error = til_mr_register(pd, address, length, access, &checked);

	if (error)
		return error;
	region->pd->users--;
	pd->users++;
	*region = (struct til_region){{address, length, mr->lkey, mr->rkey},
	                              pd,
	                              access,
	                              til_container_of(checked, struct til_region, mr)->sink,
	                              region};
	til_mr_deregister(checked);
	return 0;
}

int til_mr_register_sink(struct til_pd *pd, uint64_t length, til_sink_fn *sink, void *context, struct til_mr **mr)
{
	if (!sink)
		return til_fail(-EINVAL, "a sink region needs a handler");
	return add_region(&(struct til_region){{.length = length}, pd, TIL_ACCESS_REMOTE_WRITE, sink, context}, mr);
}

void til_mr_deregister(struct til_mr *mr)
{
	if (!mr)
		return;
	struct til_region *region = til_container_of(mr, struct til_region, mr);
	struct til_stack *stack = region->pd->stack;

	region->pd->users--;
	til_table_remove(&stack->regions, mr->rkey);
	til_pool_put(&stack->region_pool, region);
}

const char *til_region_fault(const struct til_pd *pd, uint32_t key, unsigned access)
{
	const struct til_region *region = til_table_find(&pd->stack->regions, key);

	if (!region)
		return "no region has that key";
	if (region->pd != pd)
		return "the region is in another protection domain";
	if ((region->access & access) != access)
		return "the region does not grant that access";
	return "the range reaches outside the region";
}

const struct til_sge *til_sges_find_fault(const struct til_pd *pd, const struct til_sge *sges, uint32_t count,
                                          unsigned access)
{
	for (const struct til_sge *sge = sges; sge < sges + count; sge++) {
		if (sge->lkey == TIL_LKEY_ANY || !sge->length)
			continue;
		const struct til_region *region =
		        til_region_find(pd->stack, pd, sge->lkey, (uintptr_t)sge->address, sge->length, access);

		if (!region || !til_region_has_memory(region))
			return sge;
	}
	return NULL;
}

/* The next contiguous piece of a scatter-gather list, of 1 to @length bytes. It moves *@sge and *@offset past it. */
static uint8_t *next_segment(const struct til_sge **sge, uint32_t *offset, uint32_t length, uint32_t *size)
{
	while (*offset >= (*sge)->length)
		*offset -= (*sge)++->length;
	uint8_t *stretch = (uint8_t *)(*sge)->address + *offset;

	*size = (uint32_t)til_min(length, (*sge)->length - *offset);
	*offset += *size;
	return stretch;
}

void til_sges_scatter(const struct til_sge *sges, uint32_t offset, const void *data, uint32_t length)
{
	for (uint32_t done = 0, size; done < length; done += size) {
		uint8_t *stretch = next_segment(&sges, &offset, length - done, &size);

		memcpy(stretch, (const uint8_t *)data + done, size);
	}
}

void til_sges_gather(const struct til_sge *sges, uint32_t offset, uint8_t *to, uint32_t length)
{
	for (uint32_t done = 0, size; done < length; done += size) {
		const uint8_t *stretch = next_segment(&sges, &offset, length - done, &size);

		memcpy(to + done, stretch, size);
	}
}

uint32_t til_sges_gather_crc(const struct til_sge *sges, uint32_t offset, uint8_t *to, uint32_t length, uint32_t crc)
{
	for (uint32_t done = 0, size; done < length; done += size) {
		const uint8_t *stretch = next_segment(&sges, &offset, length - done, &size);

		crc = til_crc32_copy(crc, to + done, stretch, size);
	}
	return crc;
}
