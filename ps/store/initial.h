/* What values and state start from. */
#ifndef PS_INITIAL_H
#define PS_INITIAL_H

#include "protocol/table_spec.h"

void ps_fill(void *wide, size_t count, enum til_ps_type type, double value);
/* The initial values at places @first to @first + @count of row @id. */
void ps_initialize(const struct ps_table_spec *spec, void *wide, uint64_t id, uint32_t first, size_t count);

#endif
