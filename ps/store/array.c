#include "array.h"

#include "headroom.h"

#include <stdlib.h>
#include <tillite/background.h>
#include <tillite/base.h>
#include <unistd.h>

enum {
	FIRST_CHUNK_BYTES = 256,
	/* Chunks up to this size come from the heap, where they share pages, so that a small table stays small. */
	HEAP_CHUNK_BYTES = 4 << 10,
	AHEAD_LEAST_BYTES = 32 << 10,
	AHEAD_MOST_BYTES = 8 << 20,
	STEP_BYTES = 2 << 20,
	MOST_SLOW_FAULTS = 2,
	SLOW_FAULTS_LAST_NS = 1000000000,
};

_Thread_local bool ps_array_loading;
/* A new backup loads many arrays at once. Until this time they follow the one that last gave up hugepages. */
static _Atomic uint64_t faults_are_slow_until_ns;

static int chunk_of(const struct ps_array *array, uint64_t index)
{
	return ps_array_chunk(array->first_mask, (uint32_t)index);
}

static uint64_t chunk_end(int chunk)
{
	return UINT64_C(2) << chunk;
}

static size_t chunk_offset(const struct ps_array *array, int chunk)
{
	return chunk == chunk_of(array, 0) ? 0 : chunk_end(chunk) / 2 * array->stride;
}

static size_t chunk_bytes(const struct ps_array *array, int chunk)
{
	return chunk_end(chunk) * array->stride - chunk_offset(array, chunk);
}

static void free_chunk(void *base, size_t bytes)
{
	if (bytes <= HEAP_CHUNK_BYTES)
		free(base);
	else
		ps_memory_unmap(base, bytes);
}

/* The owner and the helper thread may race here; the loser frees its chunk. */
static bool map_chunk(struct ps_array *array, int chunk)
{
	if (array->origins[chunk])
		return true;

	size_t offset = chunk_offset(array, chunk), bytes = chunk_bytes(array, chunk);
	unsigned huge = array->slow_faults < MOST_SLOW_FAULTS ? PS_MEMORY_HUGE : 0;
	char *base = bytes <= HEAP_CHUNK_BYTES ? ps_memory_allocate(bytes)
	                                       : ps_memory_map(bytes, array->numa_node, PS_MEMORY_SPARSE | huge);
	uintptr_t none = 0, origin = (uintptr_t)base - offset;

	if (base && (!origin || !atomic_compare_exchange_strong(&array->origins[chunk], &none, origin)))
		free_chunk(base, bytes);
	return array->origins[chunk];
}

/*
 * Fault the pages in up to element @end. Loading a checkpoint takes hundreds of hugepages in a row, and each slow fault
 * delays an lcore's requests. So after a few of those the array changes to small pages.
 */
static void touch(struct ps_array *array, uint64_t end)
{
	void *start = ps_array_at(array, (uint32_t)array->touched);
	size_t bytes = (end - array->touched) * array->stride;

	if (!array->is_loading || array->slow_faults >= MOST_SLOW_FAULTS) {
		ps_memory_touch(start, bytes);
		return;
	}
	if (!ps_memory_touch_stalls(start, bytes) || ++array->slow_faults < MOST_SLOW_FAULTS)
		return;
	faults_are_slow_until_ns = til_clock_ns() + SLOW_FAULTS_LAST_NS;
	for (int chunk = chunk_of(array, array->touched); chunk < PS_ARRAY_CHUNKS && array->origins[chunk]; chunk++)
		ps_memory_avoid_hugepages((void *)(array->origins[chunk] + chunk_offset(array, chunk)),
		                          chunk_bytes(array, chunk));
}

/* Returns false if memory is short. */
static bool touch_step(struct ps_array *array, uint64_t wanted)
{
	int chunk = chunk_of(array, array->touched);
	uint64_t end = til_min(til_min(wanted, chunk_end(chunk)), array->touched + STEP_BYTES / array->stride + 1);

	/* ps_memory_headroom() reads several files, which is not worth it for a small array, or for every step. */
	if (end * array->stride > til_max(array->checked_bytes, PS_HUGEPAGE_BYTES)) {
		array->starved = ps_memory_headroom() < AHEAD_MOST_BYTES;
		array->checked_bytes = array->starved ? 0 : array->touched * array->stride + AHEAD_MOST_BYTES;
	}
	if (array->starved || !map_chunk(array, chunk))
		return false;
	til_background_set_urgent(!array->is_loading &&
	                          wanted - array->touched > (wanted - til_min(wanted, array->reserved)) / 2);
	if (chunk_bytes(array, chunk) > HEAP_CHUNK_BYTES)
		touch(array, end);
	array->touched = end;
	return true;
}

/* One step at a time, so that a table's other arrays get their turns. */
static void touch_ahead(struct ps_helper_task *task)
{
	struct ps_array *array = (struct ps_array *)task;
	uint64_t wanted = array->wanted;

	if (array->touched < wanted && touch_step(array, wanted) && array->touched < array->wanted)
		ps_helper_post(task);
	else
		array->task_posted = false;
}

/* How many elements to have ready beyond @count: eight times as many at first, then as many, and later a sixteenth. */
static uint64_t margin(const struct ps_array *array, uint64_t count)
{
	uint64_t used = count * array->stride;
	uint64_t bytes = til_max(til_min(used, PS_HUGEPAGE_BYTES), til_min(used / 16, AHEAD_MOST_BYTES));

	return til_max(bytes, til_min(8 * used, AHEAD_LEAST_BYTES)) / array->stride + 1;
}

bool ps_array_extend(struct ps_array *array, uint64_t count)
{
	if (count > UINT32_MAX)
		return false;

	int last = chunk_of(array, count - 1);
	uint64_t ahead = margin(array, count);

	if (ps_array_loading && til_clock_ns() < faults_are_slow_until_ns)
		array->slow_faults = MOST_SLOW_FAULTS;
	for (int chunk = chunk_of(array, array->usable); chunk <= last; chunk++)
		if (!map_chunk(array, chunk))
			return false;
	array->reserved = count;
	array->is_loading = ps_array_loading;
	array->wanted = til_min(count + ahead, array->expected);
	if (count <= array->expected && !atomic_exchange(&array->task_posted, true))
		ps_helper_post(&array->task);
	if (array->starved && count <= array->expected)
		return false;
	array->usable = til_min(til_min(count + ahead / 4, chunk_end(last)), UINT32_MAX);
	return true;
}

bool ps_array_init(struct ps_array *array, size_t stride, uint64_t expected, int numa_node)
{
	int first = 0;

	while (chunk_end(first) * stride < FIRST_CHUNK_BYTES)
		first++;
	*array = (struct ps_array){
	        .task.run = touch_ahead,
	        .stride = stride,
	        .first_mask = (uint32_t)(chunk_end(first) - 1),
	        .numa_node = numa_node,
	        .usable = chunk_end(first),
	        .expected = til_min(expected, UINT32_MAX),
	};
	ps_helper_start();
	return map_chunk(array, first);
}

void ps_array_free(struct ps_array *array)
{
	array->wanted = 0;
	while (array->task_posted && ps_helper_is_running())
		usleep(100);
	for (int chunk = 0; chunk < PS_ARRAY_CHUNKS; chunk++)
		if (array->origins[chunk])
			free_chunk((void *)(array->origins[chunk] + chunk_offset(array, chunk)),
			           chunk_bytes(array, chunk));
}
