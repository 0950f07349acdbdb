/** @file Lists of CPUs, as Linux and the setting `cores` write them. */
#ifndef TILLITE_CPUS_H
#define TILLITE_CPUS_H

#include <tillite/base.h>

#define TIL_MAX_CPUS 1024

TIL_BEGIN_DECLS

/**
 * Read a list such as "4-7,9", which a space or a line break may end. The CPUs keep the list's order.
 * @return How many were written to @p cpus, or -EINVAL if the list is malformed.
 */
TIL_API int til_parse_cpus(const char *list, uint16_t cpus[TIL_MAX_CPUS]);

TIL_END_DECLS

#endif
