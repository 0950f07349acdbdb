/* A table's options as text. Checkpoints store these names and spellings, so they never change. */
#include "table_spec.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

static const char *const types[] = {"float32", "float64", "float16", "bfloat16", "int32", "int64", NULL};
static const char *const consistencies[] = {"sync", "async", "stale", NULL};
static const char *const initializers[] = {"constant", "uniform", "normal", NULL};
static const char *const storages[] = {"full", "bfloat16", "float16", NULL};
static const char *const rules[] = {
        "sum", "assign", "mean", "sgd", "adagrad", "rowwise_adagrad", "adam", "adamw", "ftrl", NULL,
};

#define OPTION(member) #member, offsetof(struct til_ps_table_options, member)
#define OPTIMIZER(member) #member, offsetof(struct til_ps_table_options, optimizer.member)

const struct ps_spec_field ps_spec_fields[] = {
        {OPTION(length), PS_FIELD_U64},
        {OPTION(row_length), PS_FIELD_U32},
        {OPTION(type), PS_FIELD_CHOICE, types},
        {OPTION(consistency), PS_FIELD_CHOICE, consistencies},
        {OPTION(staleness), PS_FIELD_U32},
        {OPTION(flags), PS_FIELD_U32},
        {OPTION(initializer), PS_FIELD_CHOICE, initializers},
        {OPTION(initial_mean), PS_FIELD_REAL},
        {OPTION(initial_scale), PS_FIELD_REAL},
        {OPTION(seed), PS_FIELD_U64},
        {OPTION(memory_limit), PS_FIELD_U64},
        {OPTIMIZER(rule), PS_FIELD_CHOICE, rules},
        {OPTIMIZER(nesterov), PS_FIELD_BOOL},
        {OPTIMIZER(learning_rate), PS_FIELD_REAL},
        {OPTIMIZER(momentum), PS_FIELD_REAL},
        {OPTIMIZER(dampening), PS_FIELD_REAL},
        {OPTIMIZER(weight_decay), PS_FIELD_REAL},
        {OPTIMIZER(learning_rate_decay), PS_FIELD_REAL},
        {OPTIMIZER(initial_accumulator), PS_FIELD_REAL},
        {OPTIMIZER(beta1), PS_FIELD_REAL},
        {OPTIMIZER(beta2), PS_FIELD_REAL},
        {OPTIMIZER(epsilon), PS_FIELD_REAL},
        {OPTIMIZER(l1), PS_FIELD_REAL},
        {OPTIMIZER(l2), PS_FIELD_REAL},
        {OPTION(storage), PS_FIELD_CHOICE, storages, .is_optional = true},
        {OPTION(admit_after), PS_FIELD_U32, .is_optional = true},
        {OPTION(admit_memory), PS_FIELD_U64, .is_optional = true},
        {OPTION(expire_after), PS_FIELD_U64, .is_optional = true},
        {NULL},
};

const char *til_ps_type_name(enum til_ps_type type)
{
	static const char *const of_collectives[] = {"int8", "uint8", "int16", "bool", "float32 sent as bfloat16"};

	if ((unsigned)type > TIL_PS_FLOAT32_AS_BFLOAT16)
		return "an unknown type";
	return type < TIL_PS_INT8 ? types[type] : of_collectives[type - TIL_PS_INT8];
}

const char *til_ps_rule_name(enum til_ps_rule rule)
{
	return (unsigned)rule <= TIL_PS_FTRL ? rules[rule] : "an unknown rule";
}

/* The host program may have chosen a locale with a decimal comma. */
static locale_t enter_c_locale(void)
{
	return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous)
{
	freelocale(uselocale(previous));
}

bool ps_parse_real(const char *text, double *value)
{
	locale_t previous = enter_c_locale();
	char *end;

	*value = strtod(text, &end);
	leave_c_locale(previous);
	return end != text && !*end;
}

void ps_format_real(double value, char text[PS_FIELD_TEXT_MAX])
{
	locale_t previous = enter_c_locale();

	snprintf(text, PS_FIELD_TEXT_MAX, "%.15g", value);
	if (strtod(text, NULL) != value)
		snprintf(text, PS_FIELD_TEXT_MAX, "%.17g", value);
	leave_c_locale(previous);
}

void ps_spec_field_format(const struct ps_table_spec *spec, const struct ps_spec_field *field,
                          char text[PS_FIELD_TEXT_MAX])
{
	const void *member = (const char *)&spec->options + field->offset;

	switch (field->kind) {
	case PS_FIELD_CHOICE:
		snprintf(text, PS_FIELD_TEXT_MAX, "%s", field->choices[*(const unsigned *)member]);
		break;
	case PS_FIELD_BOOL:
		snprintf(text, PS_FIELD_TEXT_MAX, "%s", *(const bool *)member ? "true" : "false");
		break;
	case PS_FIELD_U32:
		snprintf(text, PS_FIELD_TEXT_MAX, "%" PRIu32, *(const uint32_t *)member);
		break;
	case PS_FIELD_U64:
		snprintf(text, PS_FIELD_TEXT_MAX, "%" PRIu64, *(const uint64_t *)member);
		break;
	case PS_FIELD_REAL:
		ps_format_real(*(const double *)member, text);
		break;
	}
}

static bool parse_whole(const char *text, uint64_t *value)
{
	char *end;

	errno = 0;
	*value = strtoull(text, &end, 10);
	return isdigit((unsigned char)text[0]) && !*end && !errno;
}

bool ps_spec_field_parse(struct ps_table_spec *spec, const struct ps_spec_field *field, const char *text)
{
	void *member = (char *)&spec->options + field->offset;
	uint64_t whole;

	switch (field->kind) {
	case PS_FIELD_CHOICE:
		for (unsigned choice = 0; field->choices[choice]; choice++) {
			if (!strcmp(text, field->choices[choice])) {
				*(unsigned *)member = choice;
				return true;
			}
		}
		return false;
	case PS_FIELD_BOOL:
		*(bool *)member = !strcmp(text, "true");
		return *(bool *)member || !strcmp(text, "false");
	case PS_FIELD_U32:
		if (!parse_whole(text, &whole) || whole > UINT32_MAX)
			return false;
		*(uint32_t *)member = (uint32_t)whole;
		return true;
	case PS_FIELD_U64:
		return parse_whole(text, member);
	case PS_FIELD_REAL:
		return ps_parse_real(text, member);
	}
	return false;
}
