#define ALLOW_EXPERIMENTAL_API /* rte_dev_dma_map(), unchanged since 19.05. */
#include "port/dpdk/zero_copy.h"
#include "core/frame.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <rte_dev.h>
#include <rte_errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	MAX_REGIONS = 32 /* Each takes one of the 128 segment lists that DPDK has for all its memory. */
};

struct zero_copy_region {
	_Atomic uintptr_t start;
	_Atomic uintptr_t end; /* 0 once no new frame may use it. */
	const void *address;   /* As its owner gave it, before rounding. */
	size_t mapped_bytes;   /* Not 0 while the devices can read it. */
	size_t waiting_bytes;  /* Not 0 while a retired region has some of its addresses. */
	/* For each lcore, a count of one more than the mbufs that point into it. */
	struct region_users {
		_Alignas(RTE_CACHE_LINE_SIZE) struct rte_mbuf_ext_shared_info mbufs;
	} users[TIL_MAX_LCORES];
};

struct zero_copy {
	unsigned port_count;
	struct dpdk_port *ports[TIL_MAX_PORTS];
	atomic_uint count;       /* No region from here on has ever been used. */
	atomic_bool has_retired; /* Some region is deregistered, but still mapped. */
	struct zero_copy_region regions[MAX_REGIONS];
};

static struct zero_copy *table_of(const struct port *port)
{
	return ((const struct dpdk_port *)port)->zero_copy;
}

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

bool zero_copy_reads_in_place(void *queue, const void *payload, size_t length)
{
	return find(table_of(((struct port_queue *)queue)->port), payload, length);
}

void zero_copy_chain(const struct port_queue *queue, struct rte_mbuf *head, const struct til_frame *frame)
{
	struct zero_copy_region *region = find(table_of(queue->port), frame->external, frame->external_length);
	uint8_t *icrc = frame->data + frame->length;
	struct rte_mbuf *parts[2];

	head->pkt_len = til_frame_wire_length(frame);
	if (!region || rte_pktmbuf_alloc_bulk(head->pool, parts, 2)) {
		memmove(icrc + frame->external_length, icrc, TIL_ICRC_SIZE);
		memcpy(icrc, frame->external, frame->external_length);
		head->data_len = (uint16_t)head->pkt_len;
		return;
	}
	rte_mbuf_ext_refcnt_update(&region->users[queue->lcore].mbufs, 1);
	rte_pktmbuf_attach_extbuf(parts[0], (void *)frame->external, (uintptr_t)frame->external, frame->external_length,
	                          &region->users[queue->lcore].mbufs);
	parts[0]->data_len = frame->external_length;
	memcpy(rte_pktmbuf_append(parts[1], TIL_ICRC_SIZE), icrc, TIL_ICRC_SIZE);
	parts[0]->next = parts[1];
	head->next = parts[0];
	head->nb_segs = 3;
	head->data_len = frame->length;
}

/* @return NULL if the port cannot send from registered memory. */
static struct rte_device *device_of(const struct dpdk_port *port)
{
	struct rte_eth_dev_info info;

	return port->base.can.zero_copy && rte_eth_dev_info_get(port->id, &info) == 0 ? info.device : NULL;
}

static void unmap_from_port(const struct zero_copy_region *region, const struct dpdk_port *port)
{
	struct rte_device *device = device_of(port);

	if (device)
		rte_dev_dma_unmap(device, (void *)region->start, region->start, region->mapped_bytes);
}

/* Unmap the region from the first @p ports ports, and free its entry. */
static void unmap(struct zero_copy *memory, struct zero_copy_region *region, unsigned ports)
{
	for (unsigned index = 0; index < ports; index++)
		unmap_from_port(region, memory->ports[index]);
	rte_extmem_unregister((void *)region->start, region->mapped_bytes);
	region->mapped_bytes = 0;
}

static bool is_retired(const struct zero_copy_region *region)
{
	return region->mapped_bytes && !region->end;
}

static bool overlaps(const struct zero_copy_region *region, uintptr_t start, uintptr_t end)
{
	size_t bytes = region->mapped_bytes + region->waiting_bytes;

	return bytes && start < region->start + bytes && region->start < end;
}

static bool overlaps_retired(const struct zero_copy *memory, uintptr_t start, uintptr_t end)
{
	for (const struct zero_copy_region *region = memory->regions; region < memory->regions + MAX_REGIONS; region++)
		if (is_retired(region) && overlaps(region, start, end))
			return true;
	return false;
}

/*
 * A frame may wait in a transmit queue after its request has completed, so a region stays until its last mbuf goes.
 * mlx5 asks for a completion only every few dozen frames, so that takes more traffic on the queue.
 */
static void unmap_retired(struct zero_copy *memory)
{
	memory->has_retired = false;
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++) {
		bool used = false;

		if (!is_retired(region))
			continue;
		for (unsigned lcore = 0; lcore < TIL_MAX_LCORES && !used; lcore++)
			used = rte_mbuf_ext_refcnt_read(&region->users[lcore].mbufs) > 1;
		if (used)
			memory->has_retired = true;
		else
			unmap(memory, region, memory->port_count);
	}
}

static int find_free(struct zero_copy *memory, uintptr_t start, uintptr_t end, struct zero_copy_region **found)
{
	for (struct zero_copy_region *region = memory->regions + MAX_REGIONS; region-- > memory->regions;) {
		if (!region->mapped_bytes && !region->waiting_bytes)
			*found = region;
		else if (!is_retired(region) && overlaps(region, start, end))
			return til_fail(-EBUSY, "part of this memory is registered already");
	}
	return *found ? 0
	              : til_fail(-ENOSPC, "at most %d regions are sent without a copy; register fewer and larger ones",
	                         MAX_REGIONS);
}

/* The mlx5 driver asks the kernel for write access to all that it maps, and hides the cause of a refusal. */
static int check_writable(uintptr_t start, uintptr_t end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	uintptr_t from, to;
	char access[5];
	bool writable = true;

	if (!maps)
		return 0;
	while (writable && fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &from, &to, access) == 3 && from < end)
		writable = to <= start || access[1] == 'w';
	fclose(maps);
	return writable ? 0
	                : til_fail(-EACCES, "the memory is read-only, and the driver can pin only writable pages; "
	                                    "map it with PROT_WRITE, or leave it unregistered");
}

static int map(struct zero_copy *memory, struct zero_copy_region *region, uintptr_t start, uintptr_t end)
{
	if (rte_extmem_register((void *)start, end - start, NULL, 0, (size_t)getpagesize()))
		return til_fail(-rte_errno, "DPDK cannot register %zu KiB: %s", (end - start) >> 10,
		                eal_reason(rte_errno));
	region->start = start;
	region->mapped_bytes = end - start;
	for (unsigned lcore = 0; lcore < TIL_MAX_LCORES; lcore++)
		rte_mbuf_ext_refcnt_set(&region->users[lcore].mbufs, 1);
	for (unsigned index = 0; index < memory->port_count; index++) {
		struct rte_device *device = device_of(memory->ports[index]);

		if (device && rte_dev_dma_map(device, (void *)start, start, end - start)) {
			til_fail(-ENOMEM, "port %s cannot pin %zu KiB: %s; check ulimit -l",
			         memory->ports[index]->base.name, (end - start) >> 10, eal_reason(rte_errno));
			unmap(memory, region, index);
			return -ENOMEM;
		}
	}
	region->end = end;
	memory->count = (unsigned)til_max(memory->count, (unsigned)(region - memory->regions) + 1);
	return 0;
}

/* The old mapping is never used again, because its addresses may now name other pages. */
static void settle(struct zero_copy *memory)
{
	unmap_retired(memory);
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + MAX_REGIONS; region++) {
		uintptr_t end = region->start + region->waiting_bytes;

		if (!region->waiting_bytes || overlaps_retired(memory, region->start, end))
			continue;
		region->waiting_bytes = 0;
		if (map(memory, region, region->start, end))
			til_log(TIL_LOG_WARNING, "a registered buffer will be copied: %s", til_last_error());
	}
}

void zero_copy_service(struct dpdk_port *port)
{
	if (!port->zero_copy || !port->zero_copy->has_retired)
		return;
	eal_lock();
	settle(port->zero_copy);
	eal_unlock();
}

/* Only whole pages are taken, so that neighbouring allocations can be registered too. */
int zero_copy_register(struct port *port, const void *address, size_t length)
{
	size_t page = (size_t)getpagesize();
	uintptr_t start = RTE_ALIGN_CEIL((uintptr_t)address, page),
	          end = RTE_ALIGN_FLOOR((uintptr_t)address + length, page);
	struct zero_copy *memory = table_of(port);
	struct zero_copy_region *region = NULL;

	if (end <= start)
		return 0;

	int status = check_writable(start, end);

	if (status)
		return status;
	eal_lock();
	settle(memory);
	if (!(status = find_free(memory, start, end, &region))) {
		region->address = address;
		region->start = start;
		if (overlaps_retired(memory, start, end))
			region->waiting_bytes = end - start;
		else
			status = map(memory, region, start, end);
	}
	eal_unlock();
	return status;
}

void zero_copy_deregister(struct port *port, const void *address)
{
	struct zero_copy *memory = table_of(port);

	eal_lock();
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + MAX_REGIONS; region++)
		if (region->address == address)
			region->end = region->waiting_bytes = 0;
	settle(memory);
	eal_unlock();
}

int zero_copy_join(struct dpdk_port *port, const struct dpdk_port *first)
{
	struct zero_copy *memory = first->zero_copy;

	if (!memory) {
		if (!(memory = aligned_alloc(_Alignof(struct zero_copy), sizeof(*memory))))
			return til_fail(-ENOMEM, "out of memory for a port");
		memset(memory, 0, sizeof(*memory));
	}
	memory->ports[memory->port_count++] = port;
	port->zero_copy = memory;
	return 0;
}

void zero_copy_leave(struct dpdk_port *port)
{
	struct zero_copy *memory = port->zero_copy;

	if (!memory)
		return;
	assert(memory->ports[memory->port_count - 1] == port);
	memory->port_count--;
	for (struct zero_copy_region *region = memory->regions; region < memory->regions + memory->count; region++) {
		if (region->mapped_bytes)
			unmap_from_port(region, port);
		if (region->mapped_bytes && !memory->port_count)
			unmap(memory, region, 0);
	}
}
