/* Programs that use the public C interface in a real job. Each checks its own results and exits 1 on a wrong one. */
#ifndef TESTS_E2E_PS_SCENARIOS_H
#define TESTS_E2E_PS_SCENARIOS_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/ps_call.h>
#include <tillite/ps_collective.h>
#include <tillite/ps_control.h>

#define EXPECT(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == 0)
#define FAILS(call, error, words) EXPECT((call) == (error) && strstr(til_last_error(), words))

_Noreturn void give_up(const char *file, int line, const char *condition);
struct til_ps *join(unsigned roles);
struct til_ps_table *open_table(struct til_ps *ps, const char *name, struct til_ps_table_options options);
void *zeros(size_t count, size_t size);

void exact_sums(void);
void key_counts(void);
void threads(void);
void callbacks(void);
void overlap(void);
void beyond_4_gib(void);
void bad_arguments(void);
void uneven_steps(void);
void early_finisher(void);
void row_life(void);
void dropped_tables(void);
void collectives(void);
void handlers(void);
void forked_child(void);
void reopen(void);
void deadline(void);
void interruption(void);
void close_from_callbacks(void);
void late_for_a_request(void);
void late_for_a_barrier(void);
void late_for_a_condition(void);

#endif
