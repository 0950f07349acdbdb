/* Tables, random data and scratch folders for the tests of stores and checkpoints. */
#ifndef TEST_TABLES_H
#define TEST_TABLES_H

#include "store/store.h"

#include <criterion/criterion.h>
#include <limits.h>

#define expect_ok(call) cr_assert_eq((call), 0, "%s", til_last_error())
#define expect_error(call, code, words)                                                                                \
	do {                                                                                                           \
		cr_assert_eq((call), (code), "expected %s, about \"%s\"; the last error is: %s", #code, (words),       \
		             til_last_error());                                                                        \
		cr_assert(strstr(til_last_error(), (words)), "\"%s\" lacks \"%s\"", til_last_error(), (words));        \
	} while (0)

enum {
	RULE_CASES = 11
};

/* A folder for one test. */
extern char scratch[PATH_MAX];

void make_scratch(void);
void remove_scratch(void);
/* Lasts until the next call. */
const char *in_scratch(const char *name);

/* Every rule, and SGD in each of its forms, with no setting left at a value that would hide its term. */
struct til_ps_optimizer rule_case(int index);
struct ps_table_spec spec_of(struct til_ps_table_options options);
struct ps_store *store_on(const struct ps_table_spec *spec, uint32_t shard, uint32_t shard_count);
struct ps_store *store_of(struct til_ps_table_options options);

uint64_t next_random(uint64_t *state);
/* Values of @type: floats within 1 of zero, or any integers. */
void fill_random(void *to, size_t count, enum til_ps_type type, uint64_t *state);

#endif
