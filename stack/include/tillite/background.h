/**
 * @file Slow work beside a poll loop, and the names under which a loop's stalls are reported.
 *
 * The kernel lets two busy threads on one core run for milliseconds each. So an lcore that til_lcore_pin() finds
 * confined to one core hands that core out itself, from til_lcore_idle(), in slices of some tens of microseconds.
 * On any other core these calls wait for nothing.
 *
 *     til_background_begin("compaction");
 *     while (compact_a_few_kilobytes())
 *             til_background_yield();
 *     til_background_end();
 */
#ifndef TILLITE_BACKGROUND_H
#define TILLITE_BACKGROUND_H

#include <tillite/base.h>

/** About how much memory to copy, hash or write between two calls of til_background_yield(). */
#define TIL_BACKGROUND_STEP_BYTES ((size_t)32 << 10)

TIL_BEGIN_DECLS

/**
 * Begin slow work on a thread that drives no lcore. Calls do not nest. A thread that can run only on an lcore's core
 * gets a lower priority for good, so that the lcore can take the core back in the middle of a system call.
 *
 * @param activity A string constant, which the metrics give as the cause of the lcore's gaps.
 */
TIL_API void til_background_begin(const char *activity);
/**
 * If this thread's slice is used up, wait for the next: 50 ms at most. Hold no lock that the lcore needs.
 * It does nothing outside til_background_begin() and til_background_end().
 */
TIL_API void til_background_yield(void);
/** Ask for three quarters of the core instead of half, because the lcore would otherwise have to do the work itself. */
TIL_API void til_background_set_urgent(bool is_urgent);
TIL_API void til_background_end(void);

/** On an lcore that has just woken a background thread: offer it a slice now, as its priority may not get it one. */
TIL_API void til_background_expect(void);

/** Name what this thread's current pass is spent on, in case it is the longest. @p activity is a string constant. */
TIL_API void til_pass_note(const char *activity);

TIL_END_DECLS

#endif
