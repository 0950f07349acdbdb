/* A process's report is a JSON object, which --json prints as it is and the screen lays out. */
#ifndef TILLITE_COMMAND_TOP_H
#define TILLITE_COMMAND_TOP_H

#include <jansson.h>
#include <tillite/attach.h>

/* What happened between two readings, @p seconds apart. */
json_t *top_report(const struct til_process *process, const struct til_figures *before, const struct til_figures *after,
                   double seconds);
json_t *top_error_report(const struct til_process *process, const char *why);
/* @p reports is an array. */
void top_show(const json_t *reports, bool with_counters);

#endif
