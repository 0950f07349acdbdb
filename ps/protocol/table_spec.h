/* A table's definition, as the workers agree on it and checkpoints record it. */
#ifndef PS_TABLE_SPEC_H
#define PS_TABLE_SPEC_H

#include <tillite/ps_checkpoint_files.h>

#define PS_LENGTH_MAX (UINT64_C(1) << 48)
#define PS_EXPIRE_AFTER_MAX (UINT64_C(1) << 28)

/* A table's name and options. It may be copied or sent as bytes, because options.name is always NULL. */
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
	static const uint8_t sizes[] = {4, 8, 2, 2, 4, 8, 1, 1, 2, 1, 4};

	return sizes[type];
}

/* The type in which values of @type are summed and computed, and an optimizer's state is stored. */
static inline enum til_ps_type ps_state_type(enum til_ps_type type)
{
	return type == TIL_PS_FLOAT16 || type == TIL_PS_BFLOAT16 ? TIL_PS_FLOAT32 : type;
}

static inline enum til_ps_type ps_stored_type(const struct til_ps_table_options *options)
{
	if (options->storage == TIL_PS_STORE_FULL)
		return ps_state_type(options->type);
	return options->storage == TIL_PS_STORE_BFLOAT16 ? TIL_PS_BFLOAT16 : TIL_PS_FLOAT16;
}

/* Whether it has an option that checkpoints of format version 1 lack. */
static inline bool ps_spec_has_row_options(const struct ps_table_spec *spec)
{
	return spec->options.storage || spec->options.admit_after || spec->options.expire_after;
}

/* The hidden table that counts the pushes to @spec for admit_after. The caller sets its memory_limit. */
struct ps_table_spec ps_spec_of_counters(const struct ps_table_spec *spec);
bool ps_spec_is_counters(const struct ps_table_spec *spec);

/* Fails with -EINVAL on options that make no table. */
int ps_spec_from_options(const struct til_ps_table_options *options, struct ps_table_spec *spec);
/* The same checks, for a spec that came from the network or a file. It also accepts a table of counters. */
int ps_spec_check(const struct ps_table_spec *spec);
/* Fails with -EINVAL on a rate that the table's rule cannot use. */
int ps_spec_check_learning_rate(const struct ps_table_spec *spec, double learning_rate);
/* Fails with -EEXIST and the first difference, naming each side's owner, as "worker 0". */
int ps_spec_compare(const struct ps_table_spec *first, const char *first_owner, const struct ps_table_spec *second,
                    const char *second_owner);
/* Compare only the options that determine the stored state. A resumed job may change the others. */
int ps_spec_compare_stored(const struct ps_table_spec *first, const char *first_owner,
                           const struct ps_table_spec *second, const char *second_owner);

/* The options one by one, for messages and manifests. */

#define PS_FIELD_TEXT_MAX 32

enum ps_field_kind {
	PS_FIELD_CHOICE,
	PS_FIELD_BOOL,
	PS_FIELD_U32,
	PS_FIELD_U64,
	PS_FIELD_REAL
};

struct ps_spec_field {
	const char *name;
	size_t offset; /* In struct til_ps_table_options. */
	enum ps_field_kind kind;
	const char *const *choices; /* Ended by NULL. */
	bool is_optional;           /* Newer than checkpoint format 1, so a manifest leaves it out while it is zero. */
};

/* The last entry has a NULL name. */
extern const struct ps_spec_field ps_spec_fields[];

/* Text that ps_spec_field_parse() turns back into the same bits, in any locale. */
void ps_spec_field_format(const struct ps_table_spec *spec, const struct ps_spec_field *field,
                          char text[PS_FIELD_TEXT_MAX]);
bool ps_spec_field_parse(struct ps_table_spec *spec, const struct ps_spec_field *field, const char *text);

void ps_format_real(double value, char text[PS_FIELD_TEXT_MAX]);
bool ps_parse_real(const char *text, double *value);

#endif
