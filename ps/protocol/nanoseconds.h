/* Times and durations, which are nanoseconds throughout. */
#ifndef PS_NANOSECONDS_H
#define PS_NANOSECONDS_H

#include <tillite/settings.h>
#include <time.h>

/*
 * Time for which a process is suspended does not count against a deadline. To notice it, whoever watches a deadline
 * reads the clock at least this often, and discounts whatever exceeds twice that between two readings.
 */
#define PS_CLOCK_CHECK_NS UINT64_C(100000000)

static inline uint64_t ps_suspended_ns(uint64_t earlier_ns, uint64_t now_ns)
{
	return now_ns > earlier_ns + 2 * PS_CLOCK_CHECK_NS ? now_ns - earlier_ns - 2 * PS_CLOCK_CHECK_NS : 0;
}

/* A deadline, which stops at TIL_NEVER. */
static inline uint64_t ps_after(uint64_t now_ns, uint64_t wait_ns)
{
	return wait_ns > TIL_NEVER - now_ns ? TIL_NEVER : now_ns + wait_ns;
}

static inline struct timespec ps_timespec(uint64_t ns)
{
	return (struct timespec){.tv_sec = (time_t)(ns / 1000000000), .tv_nsec = (long)(ns % 1000000000)};
}

static inline double ps_seconds(uint64_t ns)
{
	return (double)ns / 1e9;
}

static inline uint64_t ps_setting_ns(const struct til_settings *settings, const char *name)
{
	return (uint64_t)til_settings_number(settings, name);
}

#endif
