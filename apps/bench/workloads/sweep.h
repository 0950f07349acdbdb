/* A sweep pushes a gradient of 1 to each row of a table and checks the answer, under a stream of urgent requests. */
#ifndef BENCH_SWEEP_H
#define BENCH_SWEEP_H

#include "workloads/rows.h"

/* Begin another sweep over all of @table's rows. The one before it on that table must have ended. */
void sweep_begin(unsigned table);
/* Let the sweep go as far as row @end, or no further than it has come if that is past. */
void sweep_limit(uint64_t end);
/* Check the answers that have come, and start more requests. Returns false once the sweep is at its limit. */
bool sweep_continue(void);
/* Time urgent requests until @meanwhile, which calls sweep_continue(), returns false. */
const struct til_histogram *sweep_run(bool (*meanwhile)(void));
/* Call it before a tail is measured. A virtual machine stalls for seconds while its host takes back freed memory. */
void let_machine_settle(void);

#endif
