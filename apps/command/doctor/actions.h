/*
 * What `tillite setup` can do to a host. An action is a JSON array of strings, so that the journal can keep it:
 * ["write", PATH, TEXT] to a kernel file, ["poke", PATH, TEXT] where the kernel may refuse, ["create", PATH, TEXT],
 * ["remove", PATH] or ["run", TOOL, ARGUMENT...]. Paths start at the machine's root.
 */
#ifndef TILLITE_COMMAND_ACTIONS_H
#define TILLITE_COMMAND_ACTIONS_H

#include "doctor/machine.h"

#include <jansson.h>

#define ACTION(...) action_of((const char *[]){__VA_ARGS__, NULL})

json_t *action_of(const char *const *words);
/* The shell command that would do the same. */
const char *action_text(const struct machine *machine, const json_t *action);
/* @p output may be NULL; otherwise it gets what a tool printed. */
int action_perform(const struct machine *machine, const json_t *action, const char **output);
/* The tool's path under the machine's root, or NULL. */
const char *find_tool(const struct machine *machine, const char *name);
/* Where an action's path lies on this machine. */
const char *machine_path(const struct machine *machine, const char *path);

#endif
