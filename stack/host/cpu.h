/* The few processor instructions that C has no words for. */
#ifndef TILLITE_HOST_CPU_H
#define TILLITE_HOST_CPU_H

#include <stdatomic.h>
#include <tillite/base.h>

/* A counter that rises at a constant but unknown rate, and is cheaper to read than the clock. */
static inline uint64_t cpu_cycles(void)
{
#ifdef __x86_64__
	return __builtin_ia32_rdtsc();
#else
	return til_clock_ns();
#endif
}

/* For each round of a busy wait: it leaves the core to its other hardware thread for a moment. */
static inline void cpu_relax(void)
{
#ifdef __x86_64__
	__builtin_ia32_pause();
#endif
}

/* Order earlier non-temporal stores, which a C release does not cover, before later stores. Only x86 makes any. */
static inline void cpu_store_fence(void)
{
#ifdef __x86_64__
	__asm__ volatile("sfence" ::: "memory");
#endif
}

#endif
