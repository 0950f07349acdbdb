/* What `tillite top` and `tillite capture` share: choosing processes, reading options and stopping. */
#ifndef TILLITE_COMMAND_TARGETS_H
#define TILLITE_COMMAND_TARGETS_H

#include <signal.h>
#include <tillite/attach.h>

extern volatile sig_atomic_t interrupted;

/* Let Ctrl-C, SIGTERM and a hang-up set `interrupted`, and a closed pipe fail the write. */
void catch_interruptions(void);
void sleep_ns(uint64_t nanoseconds);

/*
 * The processes that @p wanted names by pid or name, or with none named, all that this user may attach to.
 * Release them with free(). @return How many; none at all is an error.
 */
int find_targets(char *const *wanted, int wanted_count, struct til_process **targets);

#endif
