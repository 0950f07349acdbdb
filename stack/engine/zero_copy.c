#define ALLOW_EXPERIMENTAL_API /* rte_dev_dma_map(), unchanged since 19.05. */
#include "core/frame.h"
#include "engine/state.h"

#include <errno.h>
#include <rte_dev.h>
#include <rte_errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Lcores read the table without a lock: `end` is set last, cleared first, and read twice. */
static struct zero_copy_region *find(struct zero_copy *memory, const void *payload, size_t length)
{
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++) {
		uintptr_t end = region->end;

		if ((uintptr_t)payload + length <= end && (uintptr_t)payload >= region->start && region->end == end)
			return region;
	}
	return NULL;
}

bool zero_copy_reads_in_place(void *context, const void *payload, size_t length)
{
	struct til_lcore *lcore = context;

	return find(&lcore->engine->zero_copy, payload, length);
}

void zero_copy_chain(struct zero_copy *memory, unsigned lcore, struct rte_mbuf *head, const struct til_frame *frame)
{
	struct zero_copy_region *region = find(memory, frame->external, frame->external_length);
	uint8_t *icrc = frame->data + frame->length;
	struct rte_mbuf *parts[2];

	head->pkt_len = til_frame_wire_length(frame);
	if (!region || rte_pktmbuf_alloc_bulk(head->pool, parts, 2)) {
		memmove(icrc + frame->external_length, icrc, TIL_ICRC_SIZE);
		memcpy(icrc, frame->external, frame->external_length);
		head->data_len = (uint16_t)head->pkt_len;
		return;
	}
	rte_mbuf_ext_refcnt_update(&region->users[lcore].mbufs, 1);
	rte_pktmbuf_attach_extbuf(parts[0], (void *)frame->external, (uintptr_t)frame->external, frame->external_length,
	                          &region->users[lcore].mbufs);
	parts[0]->data_len = frame->external_length;
	memcpy(rte_pktmbuf_append(parts[1], TIL_ICRC_SIZE), icrc, TIL_ICRC_SIZE);
	parts[0]->next = parts[1];
	head->next = parts[0];
	head->nb_segs = 3;
	head->data_len = frame->length;
}

static struct rte_device *device_of(const struct wire *wire)
{
	struct rte_eth_dev_info info = {0};

	rte_eth_dev_info_get(wire->port, &info);
	return info.device;
}

static void unmap(struct til_engine *engine, struct zero_copy_region *region, unsigned wires)
{
	for (unsigned link = 0; link < wires; link++)
		if (engine->wires[link].gathers)
			rte_dev_dma_unmap(device_of(&engine->wires[link]), (void *)region->start, region->start,
			                  region->mapped_bytes);
	rte_extmem_unregister((void *)region->start, region->mapped_bytes);
	free(region->users);
	region->users = NULL;
	region->mapped_bytes = 0;
}

/* A frame may wait in a transmit queue after its request has completed, so a region outlasts its last mbuf. */
static void unmap_retired(struct til_engine *engine)
{
	struct zero_copy *memory = &engine->zero_copy;

	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++) {
		bool used = !region->mapped_bytes || region->end;

		for (unsigned lcore = 0; lcore < engine->lcore_count && !used; lcore++)
			used = rte_mbuf_ext_refcnt_read(&region->users[lcore].mbufs) > 1;
		if (!used)
			unmap(engine, region, engine->wire_count);
	}
}

static int choose_place(struct zero_copy *memory, uintptr_t start, uintptr_t end, struct zero_copy_region **place)
{
	for (struct zero_copy_region *region = memory->regions + ZERO_COPY_REGIONS; region-- > memory->regions;) {
		if (!region->mapped_bytes)
			*place = region;
		else if (start < region->start + region->mapped_bytes && region->start < end)
			return til_fail(
			        -EBUSY,
			        "part of this memory is registered already, or frames from it are still queued");
	}
	return *place ? 0
	              : til_fail(-ENOSPC, "at most %d regions are sent without a copy; register fewer and larger ones",
	                         ZERO_COPY_REGIONS);
}

static int map(struct til_engine *engine, struct zero_copy_region *region, uintptr_t start, uintptr_t end, size_t page)
{
	if (rte_extmem_register((void *)start, end - start, NULL, 0, page))
		return til_fail(-rte_errno, "DPDK cannot register %zu KiB: %s", (end - start) >> 10,
		                eal_reason(rte_errno));
	region->start = start;
	region->mapped_bytes = end - start;
	if (!(region->users = aligned_alloc(RTE_CACHE_LINE_SIZE, engine->lcore_count * sizeof(*region->users)))) {
		unmap(engine, region, 0);
		return til_fail(-ENOMEM, "out of memory for a region");
	}
	for (unsigned lcore = 0; lcore < engine->lcore_count; lcore++)
		region->users[lcore] = (struct zero_copy_users){.mbufs.refcnt = 1};
	for (unsigned link = 0; link < engine->wire_count; link++) {
		const struct wire *wire = &engine->wires[link];

		if (wire->gathers && rte_dev_dma_map(device_of(wire), (void *)start, start, end - start)) {
			til_fail(-ENOMEM, "port %s cannot pin %zu KiB: %s; check ulimit -l", wire->name,
			         (end - start) >> 10, eal_reason(rte_errno));
			unmap(engine, region, link);
			return -ENOMEM;
		}
	}
	region->end = end;
	engine->zero_copy.count =
	        RTE_MAX((unsigned)engine->zero_copy.count, (unsigned)(region - engine->zero_copy.regions) + 1);
	return 0;
}

static bool any_wire_gathers(const struct til_engine *engine)
{
	for (unsigned link = 0; link < engine->wire_count; link++)
		if (engine->wires[link].gathers)
			return !engine->orphaned;
	return false;
}

/* Only whole pages are taken, so that neighbouring allocations can be registered too. */
int til_engine_register_memory(struct til_engine *engine, const void *address, size_t length)
{
	size_t page = (size_t)getpagesize();
	uintptr_t start = RTE_ALIGN_CEIL((uintptr_t)address, page),
	          end = RTE_ALIGN_FLOOR((uintptr_t)address + length, page);
	struct zero_copy_region *region = NULL;

	if (!any_wire_gathers(engine) || end <= start)
		return 0;
	eal_lock();
	unmap_retired(engine);

	int status = choose_place(&engine->zero_copy, start, end, &region);

	if (!status) {
		region->address = address;
		status = map(engine, region, start, end, page);
	}
	eal_unlock();
	return status;
}

void til_engine_deregister_memory(struct til_engine *engine, const void *address)
{
	struct zero_copy *memory = &engine->zero_copy;

	if (!any_wire_gathers(engine))
		return;
	eal_lock();
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++)
		if (region->address == address)
			region->end = 0;
	unmap_retired(engine);
	eal_unlock();
}

void zero_copy_close(struct til_engine *engine)
{
	struct zero_copy *memory = &engine->zero_copy;

	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++)
		if (region->mapped_bytes)
			unmap(engine, region, engine->wire_count);
}
