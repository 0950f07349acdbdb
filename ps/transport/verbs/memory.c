/* Memory that the NIC can reach: the caller's registered regions, bounce buffers, and windows for answers. */
#include "transport/verbs/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <tillite/ps.h>
#include <unistd.h>

/*
 * Relaxed ordering lets PCIe reorder the NIC's accesses to a region. That is safe, as a buffer is read only after a
 * completion, which stays behind them. A device or a kernel without it ignores the flag.
 */
#define READABLE IBV_ACCESS_RELAXED_ORDERING
#define WRITABLE (READABLE | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

/* 6 MiB with one of each, which fits the usual memory-lock limit. */
static const struct {
	uint32_t size;
	uint32_t count;
	unsigned access;
} pool_shapes[] = {
        [VERBS_FOR_RECEIVES] = {PS_SEND_MAX, VERBS_POOL_RECEIVES, READABLE | IBV_ACCESS_LOCAL_WRITE},
        [VERBS_FOR_SENDS] = {PS_SEND_MAX, 128, READABLE},
        [VERBS_FOR_WRITES] = {PS_WRITE_MAX, 32, READABLE},
        [VERBS_FOR_WINDOWS] = {PS_WRITE_MAX, VERBS_WINDOW_BUFFERS, WRITABLE},
};

static int cannot_register(size_t bytes, int error, const char *cure)
{
	struct rlimit limit;

	if (error == ENOMEM && !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
		return til_fail(-ENOMEM,
		                "cannot pin %zu more bytes for the RDMA device under a memory-lock limit of %ju; "
		                "raise it (ulimit -l unlimited)",
		                bytes, (uintmax_t)limit.rlim_cur);
	return til_fail(error ? -error : -EIO, "cannot register %zu bytes with the RDMA device: %s%s", bytes,
	                strerror(error), cure);
}

int verbs_pool_create(struct verbs_transport *transport, unsigned use)
{
	unsigned shape = til_min(use, (unsigned)VERBS_FOR_RECEIVES);
	struct verbs_pool *pool = &transport->pools[use];
	size_t bytes = (size_t)pool_shapes[shape].size * pool_shapes[shape].count;
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (memory == MAP_FAILED)
		return til_fail(-ENOMEM, "out of memory for bounce buffers");
	madvise(memory, bytes, MADV_DONTFORK);
	*pool = (struct verbs_pool){memory, .size = pool_shapes[shape].size, .count = pool_shapes[shape].count};
	pool->mr = ibv_reg_mr_iova2(transport->pd, memory, bytes, (uintptr_t)memory, pool_shapes[shape].access);
	if (!pool->mr)
		return cannot_register(bytes, errno, "");
	for (uint32_t i = 0; i < pool->count; i++)
		verbs_pool_give(pool, pool->memory + (size_t)i * pool->size);
	return 0;
}

static struct verbs_region *regions(const struct verbs_transport *transport)
{
	return transport->regions.data;
}

void verbs_memory_destroy(struct verbs_transport *transport)
{
	for (struct verbs_pool *pool = transport->pools; pool < transport->pools + VERBS_POOLS; pool++) {
		if (pool->mr)
			ibv_dereg_mr(pool->mr);
		if (pool->memory)
			munmap(pool->memory, (size_t)pool->size * pool->count);
		*pool = (struct verbs_pool){0};
	}
	while (transport->region_count)
		ibv_dereg_mr(regions(transport)[--transport->region_count].mr);
	ps_buffer_free(&transport->regions);
}

/* The index of the first region that ends after @address. */
static size_t index_after(const struct verbs_transport *transport, uintptr_t address)
{
	size_t low = 0, high = transport->region_count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (regions(transport)[middle].end <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

const struct verbs_region *verbs_region_of(const struct verbs_transport *transport, const void *data, size_t bytes)
{
	uintptr_t begin = (uintptr_t)data;
	size_t index = index_after(transport, begin);
	const struct verbs_region *region = index < transport->region_count ? &regions(transport)[index] : NULL;

	return region && region->begin <= begin && bytes <= region->end - begin ? region : NULL;
}

bool verbs_touches_device(const struct verbs_transport *transport, const void *data, size_t bytes)
{
	for (size_t index = index_after(transport, (uintptr_t)data);
	     index < transport->region_count && regions(transport)[index].begin < (uintptr_t)data + bytes; index++)
		if (regions(transport)[index].is_device)
			return true;
	return false;
}

static int pin(struct ibv_pd *pd, struct verbs_region *region, unsigned flags, int dmabuf_fd)
{
	size_t bytes = region->end - region->begin;
	void *address = (void *)region->begin;

	region->writable = true;
	if (dmabuf_fd >= 0) {
		if (region->begin % sysconf(_SC_PAGESIZE))
			return til_fail(-EINVAL, "a dma-buf is mapped from the start of a page, and %p is none",
			                address);
		region->mr = ibv_reg_dmabuf_mr(pd, 0, bytes, region->begin, dmabuf_fd, WRITABLE);
		return region->mr ? 0
		                  : cannot_register(bytes, errno,
		                                    "; a dma-buf needs Linux 5.12 and a driver that takes "
		                                    "one, as mlx5's does");
	}
	region->mr = ibv_reg_mr(pd, address, bytes, WRITABLE);
	if (!region->mr && errno == EFAULT) {
		/* Read-only memory can still be pushed. */
		region->writable = false;
		region->mr = ibv_reg_mr(pd, address, bytes, READABLE);
	}
	if (region->mr)
		return 0;
	return cannot_register(bytes, errno,
	                       flags & TIL_PS_DEVICE_MEMORY ? "; give the buffer's dma-buf, or load the "
	                                                      "GPU's peer-memory module (nvidia-peermem)"
	                                                    : "");
}

int verbs_register(struct ps_transport *base, void *address, size_t bytes, unsigned flags, int dmabuf_fd)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;
	struct verbs_region region = {(uintptr_t)address, (uintptr_t)address + bytes,
	                              .is_device = flags & TIL_PS_DEVICE_MEMORY};
	size_t index = index_after(transport, region.begin);
	int status;

	if (!transport->has_device)
		return til_fail(-ENOTCONN, "memory can be registered only once the worker has reached a server");
	if (!address || region.end <= region.begin)
		return til_fail(-EINVAL, "%zu bytes at %p are no buffer to register", bytes, address);
	if (index < transport->region_count && regions(transport)[index].begin < region.end)
		return til_fail(-EEXIST, "the buffer at %p overlaps one that is registered; unregister %p first",
		                address, (void *)regions(transport)[index].begin);
	if (ps_buffer_reserve(&transport->regions, (transport->region_count + 1) * sizeof(region)))
		return til_fail(-ENOMEM, "out of memory for a registration");
	status = pin(transport->pd, &region, flags, dmabuf_fd);
	if (status)
		return status;
	memmove(&regions(transport)[index + 1], &regions(transport)[index],
	        (transport->region_count++ - index) * sizeof(region));
	regions(transport)[index] = region;
	return 0;
}

int verbs_unregister(struct ps_transport *base, void *address)
{
	struct verbs_transport *transport = (struct verbs_transport *)base;
	size_t index = index_after(transport, (uintptr_t)address);
	int error;

	if (index == transport->region_count || regions(transport)[index].begin != (uintptr_t)address)
		return til_fail(-ENOENT, "no registered buffer starts at %p", address);
	error = ibv_dereg_mr(regions(transport)[index].mr);
	if (error)
		return til_fail(-error, "cannot unregister the buffer at %p: %s", address, strerror(error));
	memmove(&regions(transport)[index], &regions(transport)[index + 1],
	        (--transport->region_count - index) * sizeof(struct verbs_region));
	return 0;
}

/* Which caller's buffer the bounce buffer at @address replaces, or NULL if @address is not a bounce buffer. */
static struct verbs_bounced_window *bounced_window_at(struct verbs_transport *transport, uint64_t address)
{
	const struct verbs_pool *pool = &transport->pools[VERBS_FOR_WINDOWS];
	uint64_t number = (address - (uintptr_t)pool->memory) / pool->size;

	return number < pool->count ? &transport->bounced_windows[number] : NULL;
}

/*
 * If no bounce buffer is free or large enough, the caller's memory is registered for this one reply. Waiting could
 * deadlock: the requests that hold the buffers may be waiting for a round that needs this request.
 */
int verbs_open_window(struct ps_channel *base, void *data, uint64_t bytes, struct ps_window *window)
{
	struct verbs_transport *transport = ((struct verbs_channel *)base)->transport;
	const struct verbs_region *region = verbs_region_of(transport, data, bytes);
	struct verbs_pool *pool = &transport->pools[VERBS_FOR_WINDOWS];
	struct ibv_mr *mr;
	void *bounce;

	if (!region && verbs_touches_device(transport, data, bytes))
		return til_fail(-EFAULT, VERBS_PARTLY_DEVICE_ERROR);
	if (region && region->writable) {
		*window = (struct ps_window){(uintptr_t)data, region->mr->rkey, NULL};
	} else if (!region && bytes <= pool->size && (bounce = verbs_pool_take(pool))) {
		*window = (struct ps_window){(uintptr_t)bounce, pool->mr->rkey, NULL};
		*bounced_window_at(transport, window->address) = (struct verbs_bounced_window){data, bytes};
	} else if ((mr = ibv_reg_mr(transport->pd, data, bytes, WRITABLE))) {
		*window = (struct ps_window){(uintptr_t)data, mr->rkey, mr};
	} else {
		return cannot_register(bytes, errno == EAGAIN ? ENOMEM : errno,
		                       "; pull into ordinary, writable memory");
	}
	return 0;
}

void verbs_close_window(struct ps_channel *base, struct ps_window *window, bool filled)
{
	struct verbs_transport *transport = ((struct verbs_channel *)base)->transport;
	const struct verbs_bounced_window *bounced = bounced_window_at(transport, window->address);

	if (window->handle)
		ibv_dereg_mr(window->handle);
	if (!bounced)
		return;
	if (filled)
		memcpy(bounced->data, (void *)(uintptr_t)window->address, bounced->bytes);
	verbs_pool_give(&transport->pools[VERBS_FOR_WINDOWS], (void *)(uintptr_t)window->address);
}
