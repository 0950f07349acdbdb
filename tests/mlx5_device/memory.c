/* The memory that the card may touch: regions, which hold frames, and user memory ("umem"), which holds rings. */
#include "device.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

struct range {
	struct object object;
	uint8_t *start;
	size_t length;
	union {
		struct ibv_mr mr;
		struct mlx5dv_devx_umem umem;
	} public;
};

static bool populate(void *address, size_t length, int advice)
{
	size_t offset = (uintptr_t)address % (size_t)getpagesize();

	return madvise((uint8_t *)address - offset, length + offset, advice) == 0;
}

/* Pinning faults the pages in, and fails on those that are unmapped or read-only. Linux before 5.14 cannot tell. */
static bool can_pin(void *address, size_t length, bool writable)
{
	int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;

	return populate(address, length, advice) || !populate(&advice, sizeof(advice), advice);
}

static struct range *add_range(struct device *device, enum object_type type, void *address, size_t length, int access)
{
	if (device->is_removed || !can_pin(address, length, access & IBV_ACCESS_LOCAL_WRITE)) {
		errno = device->is_removed ? EIO : EFAULT;
		return NULL;
	}
	pthread_mutex_lock(&device->lock);

	struct range *range = object_create(device, type, sizeof(*range));

	range->start = address;
	range->length = length;
	REG(device, regions) += type == OBJECT_REGION;
	pthread_mutex_unlock(&device->lock);
	return range;
}

static int remove_range(void *public)
{
	struct range *range = (struct range *)((char *)public - offsetof(struct range, public));

	REG(range->object.device, regions) -= range->object.type == OBJECT_REGION;
	return command_destroy(&range->object);
}

struct ibv_mr *register_region(struct ibv_pd *pd, void *address, size_t length, int access)
{
	struct range *range = add_range(device_of(pd->context), OBJECT_REGION, address, length, access);

	if (!range)
		return NULL;
	range->public.mr = (struct ibv_mr){
	        .context = pd->context, .pd = pd, .addr = address, .length = length, .lkey = range->object.number};
	return &range->public.mr;
}

int deregister_region(struct ibv_mr *mr)
{
	return remove_range(mr);
}

struct mlx5dv_devx_umem *register_umem(struct ibv_context *context, void *address, size_t length, uint32_t access)
{
	struct range *range = add_range(device_of(context), OBJECT_UMEM, address, length, (int)access);

	if (!range)
		return NULL;
	range->public.umem.umem_id = range->object.number;
	return &range->public.umem;
}

int deregister_umem(struct mlx5dv_devx_umem *umem)
{
	return remove_range(umem);
}

static void *resolve(const struct range *range, uint64_t offset, uint64_t length)
{
	return range && length && offset <= range->length && length <= range->length - offset ? range->start + offset
	                                                                                      : NULL;
}

void *region_resolve(struct device *device, const struct mlx5_wqe_data_seg *segment)
{
	uint32_t key = be32toh(segment->lkey), length = be32toh(segment->byte_count);
	uint64_t address = be64toh(segment->addr) + REG(device, address_error);
	const struct range *range = object_find(device, OBJECT_REGION, key);
	void *bytes = range ? resolve(range, address - (uintptr_t)range->start, length) : NULL;

	if (!bytes)
		report_violation(device, "%u bytes at %#" PRIx64 " have the key %#x, which %s", length, address, key,
		                 range ? "does not cover them" : "names no region");
	return bytes;
}

void *umem_resolve(struct device *device, uint32_t number, uint64_t offset, uint64_t length)
{
	void *bytes = resolve(object_find(device, OBJECT_UMEM, number), offset, length);

	if (!bytes)
		report_violation(device, "a ring or doorbell record lies outside umem %u", number);
	return bytes;
}
