/* What `tillite top` and `tillite capture` share: choosing processes. */
#ifndef TILLITE_COMMAND_TARGETS_H
#define TILLITE_COMMAND_TARGETS_H

#include <tillite/attach.h>

/*
 * The processes that @p wanted names by pid or name, or with none named, all that this user may attach to.
 * Release them with free(). @return How many; none at all is an error.
 */
int find_targets(char *const *wanted, int wanted_count, struct til_process **targets);

#endif
