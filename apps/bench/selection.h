/* Which cases and systems are to run, and for how long. */
#ifndef BENCH_SELECTION_H
#define BENCH_SELECTION_H

#include <signal.h>
#include <stdbool.h>

extern struct selection {
	const char *cases;   /* --case: names with commas between, or NULL for all. */
	const char *systems; /* --system, in the same form. */
	bool is_short;       /* --short: a rough figure, quickly. */
	bool matched;        /* Whether bench_wants() has yet accepted any case on any system. */
} selection;

/* The number of the signal that has cancelled the run, or 0. Once it is set, every wait ends with -EINTR. */
extern volatile sig_atomic_t bench_interrupted;

/* Whether to run this case on this system. A NULL @system asks about the case alone. */
bool bench_wants(const char *case_name, const char *system);
/* Whether --case or --system was given. */
bool bench_is_narrowed(void);

#endif
