#include "memory.h"

#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <tillite/background.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#define UNMAP_STEP_BYTES (4 * PS_HUGEPAGE_BYTES)
#define TOUCH_STEP_BYTES ((size_t)128 << 10)
/* A hugepage fault takes about 0.1 ms, or several ms where a virtual machine's host backs it with small pages. */
#define SLOW_FAULT_NS 1000000

static _Thread_local size_t refused_bytes;

static size_t page_bytes(void)
{
	return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t round_up(size_t bytes, size_t unit)
{
	return (bytes + unit - 1) / unit * unit;
}

/* Best effort: containers often forbid it. */
static void prefer_node(void *memory, size_t bytes, int node)
{
	enum {
		WORD_BITS = sizeof(unsigned long) * CHAR_BIT,
		NODES_MAX = 1024
	};
	unsigned long nodes[NODES_MAX / WORD_BITS] = {0};

	if (node < 0 || node >= NODES_MAX)
		return;
	nodes[node / WORD_BITS] = 1ul << node % WORD_BITS;
	syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, nodes, NODES_MAX + 1ul, 0);
}

void *ps_memory_map(size_t bytes, int numa_node, unsigned flags)
{
	bool huge = flags & PS_MEMORY_HUGE && bytes >= PS_HUGEPAGE_BYTES;
	size_t length = round_up(bytes, page_bytes()), slack = huge ? PS_HUGEPAGE_BYTES : 0;
	char *mapping = mmap(NULL, length + slack, PROT_READ | PROT_WRITE,
	                     MAP_PRIVATE | MAP_ANONYMOUS | (flags & PS_MEMORY_SPARSE ? MAP_NORESERVE : 0), -1, 0);

	if (mapping == MAP_FAILED) {
		refused_bytes = length + slack;
		return NULL;
	}
	if (huge) {
		size_t lead = -(uintptr_t)mapping % PS_HUGEPAGE_BYTES;

		if (lead)
			munmap(mapping, lead);
		mapping += lead;
		munmap(mapping + length, slack - lead);
	}
	if (bytes >= PS_HUGEPAGE_BYTES)
		madvise(mapping, length, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	prefer_node(mapping, length, numa_node);
	return mapping;
}

void *ps_memory_allocate(size_t bytes)
{
	void *memory = aligned_alloc(64, round_up(bytes, 64));

	return memory ? memset(memory, 0, bytes) : NULL;
}

size_t ps_memory_refused(void)
{
	return refused_bytes;
}

void ps_memory_unmap(void *memory, size_t bytes)
{
	if (!memory)
		return;
	/* In pieces, since the call holds a lock that the lcore's own mmap() would wait for. */
	for (size_t done = 0; done < bytes; done += UNMAP_STEP_BYTES) {
		munmap((char *)memory + done, til_min(bytes - done, UNMAP_STEP_BYTES));
		til_background_yield();
	}
}

void ps_memory_touch(void *memory, size_t bytes)
{
	size_t page = page_bytes();
	char *at = (char *)memory - (uintptr_t)memory % page, *end = (char *)memory + bytes;

	/* In pieces, since the call holds a lock that the lcore's own mmap() would wait for. */
	while (at < end) {
		size_t piece = til_min((size_t)(end - at), TOUCH_STEP_BYTES);

		if (madvise(at, piece, MADV_POPULATE_WRITE) && errno == EINVAL) /* Before Linux 5.14. */
			for (size_t offset = 0; offset < piece; offset += page)
				atomic_fetch_or((volatile atomic_char *)(at + offset), 0);
		at += piece;
		til_background_yield();
	}
}

static uint64_t thread_cpu_ns(void)
{
	struct timespec time = {0};

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

bool ps_memory_touch_stalls(void *memory, size_t bytes)
{
	uint64_t began_ns = thread_cpu_ns();
	cpu_set_t cores;

	ps_memory_touch(memory, bytes);
	return thread_cpu_ns() - began_ns > SLOW_FAULT_NS && !sched_getaffinity(0, sizeof(cores), &cores) &&
	       CPU_COUNT(&cores) == 1;
}

void ps_memory_avoid_hugepages(void *memory, size_t bytes)
{
	madvise(memory, bytes, MADV_NOHUGEPAGE);
}

void ps_memory_forget(void *memory, size_t bytes)
{
	size_t page = page_bytes(), lead = -(uintptr_t)memory % page;

	if (bytes >= lead + page)
		madvise((char *)memory + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}
