/* How to undo what `tillite setup` has changed, written down before each change is made. */
#ifndef TILLITE_COMMAND_JOURNAL_H
#define TILLITE_COMMAND_JOURNAL_H

#include "doctor/actions.h"

#define JOURNAL_PATH "/var/lib/tillite/setup.json"

/* The changes, oldest first; an empty array if there is no journal. */
int journal_load(const struct machine *machine, json_t **changes);
/* An empty journal is removed. */
int journal_save(const struct machine *machine, json_t *changes);
/* Whether the journal already records the original state of what @p change modifies. */
bool journal_has(const json_t *changes, const json_t *change);

#endif
