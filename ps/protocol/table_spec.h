/* A table's definition, as the workers agree on it and checkpoints record it. */
#ifndef PS_TABLE_SPEC_H
#define PS_TABLE_SPEC_H

#include <tillite/ps.h>

/* Holds no pointer: options.name is NULL. */
struct ps_table_spec {
	char name[TIL_PS_NAME_MAX];
	struct til_ps_table_options options;
};

static inline bool ps_spec_is_sparse(const struct ps_table_spec *spec)
{
	return spec->options.length == 0;
}

static inline size_t ps_type_size(enum til_ps_type type)
{
	static const uint8_t sizes[] = {4, 8, 2, 2, 4, 8};

	return sizes[type];
}

/* The type in which values of @type are summed and stored. */
static inline enum til_ps_type ps_state_type(enum til_ps_type type)
{
	return type == TIL_PS_FLOAT16 || type == TIL_PS_BFLOAT16 ? TIL_PS_FLOAT32 : type;
}

const char *ps_type_name(enum til_ps_type type);

/* Fails with -EINVAL on options that make no table. */
int ps_spec_from_options(const struct til_ps_table_options *options, struct ps_table_spec *spec);
/* The same checks, for a spec that came from the network or a file. */
int ps_spec_check(const struct ps_table_spec *spec);
/* Fails with -EEXIST and the first difference, naming each side's owner, as "worker 0". */
int ps_spec_compare(const struct ps_table_spec *first, const char *first_owner, const struct ps_table_spec *second,
		    const char *second_owner);

#endif
