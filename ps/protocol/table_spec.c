/* Which options make a table, and whether two sets of them make the same one. */
#include "table_spec.h"

#include "layout.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define KNOWN_FLAGS                                                                                                    \
	(TIL_PS_AVERAGE | TIL_PS_DETERMINISTIC | TIL_PS_CHECK_FINITE | TIL_PS_EVICT | TIL_PS_CONTINUE_WITHOUT_LEAVERS)

/* No program can give a table a name with a tab in it, so none collides with these. */
#define COUNTERS_SUFFIX "\t(admission counters)"

struct til_ps_optimizer til_ps_optimizer_defaults(enum til_ps_rule rule, double learning_rate)
{
	struct til_ps_optimizer optimizer = {.rule = rule, .learning_rate = learning_rate};

	switch (rule) {
	case TIL_PS_ADAGRAD:
	case TIL_PS_ROWWISE_ADAGRAD:
		optimizer.epsilon = 1e-10;
		break;
	case TIL_PS_ADAM:
	case TIL_PS_ADAMW:
		optimizer.beta1 = 0.9;
		optimizer.beta2 = 0.999;
		optimizer.epsilon = 1e-8;
		optimizer.weight_decay = rule == TIL_PS_ADAMW ? 0.01 : 0;
		break;
	case TIL_PS_FTRL:
		optimizer.beta1 = 1;
		optimizer.l1 = 1;
		break;
	default:
		break;
	}
	return optimizer;
}

/* The length of the printable UTF-8 character at @text, or 0. */
static int character_length(const unsigned char *text)
{
	static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};

	if (text[0] < 0x80)
		return text[0] >= ' ' && text[0] != 0x7f;
	if (text[0] < 0xc0 || text[0] >= 0xf8)
		return 0;

	int length = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
	uint32_t code = text[0] & (0x7fu >> length);

	for (int i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3fu);
	}
	return code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

/* The last @unchecked_bytes may be any characters. */
static int check_name(const char *name, size_t unchecked_bytes)
{
	size_t bytes = name ? strnlen(name, TIL_PS_NAME_MAX) : 0;

	if (bytes == 0 || bytes == TIL_PS_NAME_MAX)
		return til_fail(-EINVAL, "a table needs a name of 1 to %d bytes", TIL_PS_NAME_MAX - 1);
	for (size_t at = 0; at < bytes - unchecked_bytes;) {
		int length = character_length((const unsigned char *)name + at);

		if (!length)
			return til_fail(-EINVAL,
			                "a table's name must be printable UTF-8, and byte %zu of \"%.*s...\" is not",
			                at, (int)at, name);
		at += (size_t)length;
	}
	return 0;
}

static int check_field(const struct ps_table_spec *spec, const struct ps_spec_field *field)
{
	const unsigned char *at = (const unsigned char *)&spec->options + field->offset;
	uint32_t choice, choice_count = 0;
	double real;

	switch (field->kind) {
	case PS_FIELD_CHOICE:
		memcpy(&choice, at, sizeof(choice));
		while (field->choices[choice_count])
			choice_count++;
		if (choice >= choice_count)
			return til_fail(-EINVAL, "there is no %s %" PRIu32, field->name, choice);
		return 0;
	case PS_FIELD_BOOL:
		return *at > 1 ? til_fail(-EINVAL, "%s is neither true nor false", field->name) : 0;
	case PS_FIELD_REAL:
		memcpy(&real, at, sizeof(real));
		if (!isfinite(real))
			return til_fail(-EINVAL, "%s is %g; it must be finite", field->name, real);
		if (real < 0 && field->offset != offsetof(struct til_ps_table_options, initial_mean))
			return til_fail(-EINVAL, "%s is %g; it must not be negative", field->name, real);
		return 0;
	default:
		return 0;
	}
}

static const char *shape_fault(const struct til_ps_table_options *options)
{
	if (!options->length && !options->row_length)
		return "set length for a dense table, or row_length alone for a sparse one";
	if (options->length > PS_LENGTH_MAX)
		return "length is past the limit of 2^48 elements";
	if (options->row_length * ps_type_size(options->type) > PS_MAX_ROW_BYTES)
		return "a row is past the limit of 65536 bytes; split it over several ids";
	if (options->row_length && options->length % options->row_length)
		return "length must be a multiple of row_length";
	if (options->flags & ~(uint32_t)KNOWN_FLAGS)
		return "it sets a flag that this release lacks; upgrade the library";
	if (options->length && (options->memory_limit || options->flags & TIL_PS_EVICT))
		return "only a sparse table takes a memory limit or eviction";
	if (options->flags & TIL_PS_EVICT && !options->memory_limit)
		return "eviction needs a memory_limit";
	return NULL;
}

static const char *row_option_fault(const struct ps_table_spec *spec)
{
	const struct til_ps_table_options *options = &spec->options;

	if (options->length && ps_spec_has_row_options(spec))
		return "only a sparse table takes storage, admit_after or expire_after";
	if (options->storage && ps_state_type(options->type) != TIL_PS_FLOAT32)
		return "16-bit storage needs the type float32, float16 or bfloat16";
	if (options->expire_after > PS_EXPIRE_AFTER_MAX)
		return "expire_after is past the limit of 2^28 steps";
	if (options->admit_memory && !options->admit_after)
		return "admit_memory needs admit_after";
	if (options->admit_after && strlen(spec->name) + sizeof(COUNTERS_SUFFIX) > TIL_PS_NAME_MAX)
		return "with admit_after, a name has at most 106 bytes";
	return NULL;
}

struct ps_table_spec ps_spec_of_counters(const struct ps_table_spec *spec)
{
	struct ps_table_spec counters = {.options = {
	                                         .size = sizeof(counters.options),
	                                         .row_length = 1,
	                                         .type = TIL_PS_INT32,
	                                         .flags = TIL_PS_EVICT,
	                                         .expire_after = spec->options.expire_after,
	                                 }};

	snprintf(counters.name, sizeof(counters.name), "%.*s" COUNTERS_SUFFIX,
	         (int)(TIL_PS_NAME_MAX - sizeof(COUNTERS_SUFFIX)), spec->name);
	return counters;
}

bool ps_spec_is_counters(const struct ps_table_spec *spec)
{
	size_t bytes = strnlen(spec->name, TIL_PS_NAME_MAX), suffix_bytes = strlen(COUNTERS_SUFFIX);

	return bytes > suffix_bytes && !memcmp(spec->name + bytes - suffix_bytes, COUNTERS_SUFFIX, suffix_bytes);
}

static const char *integer_fault(const struct til_ps_table_options *options)
{
	double bound = options->type == TIL_PS_INT32 ? 0x1p31 : 0x1p63, start = options->initial_mean;

	if (options->type != TIL_PS_INT32 && options->type != TIL_PS_INT64)
		return NULL;
	if (options->optimizer.rule > TIL_PS_ASSIGN || options->flags & TIL_PS_AVERAGE)
		return "integers can only be summed or assigned; means and optimizers need floats";
	if (options->initializer != TIL_PS_CONSTANT || start != floor(start) || start < -bound || start >= bound)
		return "integers need the constant initializer, with an initial_mean that their type holds";
	return NULL;
}

static const char *optimizer_fault(const struct til_ps_table_options *options)
{
	const struct til_ps_optimizer *optimizer = &options->optimizer;
	bool adam = optimizer->rule == TIL_PS_ADAM || optimizer->rule == TIL_PS_ADAMW;
	bool adagrad = optimizer->rule == TIL_PS_ADAGRAD || optimizer->rule == TIL_PS_ROWWISE_ADAGRAD;

	for (size_t i = 0; i < sizeof(optimizer->reserved) / sizeof(optimizer->reserved[0]); i++)
		if (optimizer->reserved[i] != 0)
			return "the optimizer sets a member that this release lacks; upgrade the library";
	if (optimizer->rule == TIL_PS_ROWWISE_ADAGRAD && !options->row_length)
		return "row-wise Adagrad needs a row_length";
	if (optimizer->rule == TIL_PS_SGD && optimizer->nesterov &&
	    (optimizer->momentum == 0 || optimizer->dampening != 0))
		return "Nesterov's method needs a momentum above 0 and no dampening";
	if (adam && (optimizer->beta1 >= 1 || optimizer->beta2 >= 1))
		return "Adam's beta1 and beta2 must be below 1";
	if ((adam || adagrad) && optimizer->epsilon == 0)
		return "epsilon is 0, which turns a zero gradient into NaN; use a small value such as 1e-8";
	return NULL;
}

int ps_spec_check_learning_rate(const struct ps_table_spec *spec, double learning_rate)
{
	if (!isfinite(learning_rate) || learning_rate < 0)
		return til_fail(-EINVAL, "table \"%s\": the learning rate is %g; it must be finite and not negative",
		                spec->name, learning_rate);
	if (spec->options.optimizer.rule == TIL_PS_FTRL && learning_rate == 0)
		return til_fail(-EINVAL, "table \"%s\": FTRL divides by its learning rate, which must be above 0",
		                spec->name);
	return 0;
}

int ps_spec_check(const struct ps_table_spec *spec)
{
	if (check_name(spec->name, ps_spec_is_counters(spec) ? strlen(COUNTERS_SUFFIX) : 0))
		return -EINVAL;
	for (const struct ps_spec_field *field = ps_spec_fields; field->name; field++)
		if (check_field(spec, field))
			return til_fail(-EINVAL, "table \"%s\": %s", spec->name, til_last_error());

	const char *fault = shape_fault(&spec->options);

	if (!fault)
		fault = row_option_fault(spec);
	if (!fault)
		fault = integer_fault(&spec->options);
	if (!fault)
		fault = optimizer_fault(&spec->options);
	if (fault)
		return til_fail(-EINVAL, "table \"%s\": %s", spec->name, fault);
	return ps_spec_check_learning_rate(spec, spec->options.optimizer.learning_rate);
}

int ps_spec_from_options(const struct til_ps_table_options *options, struct ps_table_spec *spec)
{
	memset(spec, 0, sizeof(*spec));
	if (til_options_copy(&spec->options, sizeof(spec->options), options, "til_ps_table_options") ||
	    check_name(spec->options.name, 0))
		return -EINVAL;
	memcpy(spec->name, spec->options.name, strlen(spec->options.name));
	spec->options.name = NULL;
	spec->options.size = sizeof(spec->options);
	return ps_spec_check(spec);
}

static bool shapes_state(const struct ps_table_spec *first, const struct ps_table_spec *second,
                         const struct ps_spec_field *field)
{
	const struct til_ps_optimizer *one = &first->options.optimizer, *other = &second->options.optimizer;

	switch (field->offset) {
	case offsetof(struct til_ps_table_options, length):
	case offsetof(struct til_ps_table_options, row_length):
	case offsetof(struct til_ps_table_options, type):
	case offsetof(struct til_ps_table_options, optimizer.rule):
	case offsetof(struct til_ps_table_options, storage):
		return true;
	case offsetof(struct til_ps_table_options, expire_after):
		return !first->options.expire_after != !second->options.expire_after;
	case offsetof(struct til_ps_table_options, optimizer.momentum):
		return one->rule == TIL_PS_SGD && (one->momentum == 0) != (other->momentum == 0);
	default:
		return false;
	}
}

/* Describe the first flag in which two tables differ, in place of the numbers that manifests store. */
static const char *describe_flags(uint32_t first, uint32_t second, char *one, char *other)
{
	static const char *const names[] = {"average", "deterministic", "check_finite", "evict",
	                                    "continue_without_leavers"};
	unsigned bit = (unsigned)__builtin_ctz(first ^ second);

	snprintf(one, PS_FIELD_TEXT_MAX, "%s", first >> bit & 1 ? "on" : "off");
	snprintf(other, PS_FIELD_TEXT_MAX, "%s", second >> bit & 1 ? "on" : "off");
	return bit < sizeof(names) / sizeof(*names) ? names[bit] : "an unknown flag";
}

static int compare(const struct ps_table_spec *first, const char *first_owner, const struct ps_table_spec *second,
                   const char *second_owner, bool stored_only)
{
	for (const struct ps_spec_field *field = ps_spec_fields; field->name; field++) {
		char one[PS_FIELD_TEXT_MAX], other[PS_FIELD_TEXT_MAX];
		const char *name = field->name;

		if (stored_only && !shapes_state(first, second, field))
			continue;
		ps_spec_field_format(first, field, one);
		ps_spec_field_format(second, field, other);
		if (!strcmp(one, other))
			continue;
		if (field->offset == offsetof(struct til_ps_table_options, flags))
			name = describe_flags(first->options.flags, second->options.flags, one, other);
		return til_fail(-EEXIST, "table \"%s\": %s has %s %s but %s has %s %s; give both the same options",
		                first->name, first_owner, name, one, second_owner, name, other);
	}
	return 0;
}

int ps_spec_compare(const struct ps_table_spec *first, const char *first_owner, const struct ps_table_spec *second,
                    const char *second_owner)
{
	return compare(first, first_owner, second, second_owner, false);
}

int ps_spec_compare_stored(const struct ps_table_spec *first, const char *first_owner,
                           const struct ps_table_spec *second, const char *second_owner)
{
	return compare(first, first_owner, second, second_owner, true);
}
