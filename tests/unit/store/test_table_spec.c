#include "tables.h"

#include <errno.h>
#include <math.h>

static int check(struct til_ps_table_options options)
{
	struct ps_table_spec spec;

	options.size = sizeof(options);
	options.name = options.name ? options.name : "w";
	return ps_spec_from_options(&options, &spec);
}

#define expect_refused(words, ...) expect_error(check((struct til_ps_table_options){__VA_ARGS__}), -EINVAL, words)

Test(table_spec, options_that_make_no_table_are_refused_with_the_cause)
{
	expect_refused("set length", .length = 0);
	expect_refused("2^48", .length = UINT64_MAX);
	expect_refused("65536 bytes", .row_length = 16385);
	expect_refused("multiple of row_length", .length = 10, .row_length = 3);
	expect_refused("no type 6", .length = 1, .type = 6);
	expect_refused("no rule 99", .length = 1, .optimizer.rule = 99);
	expect_refused("flag", .length = 1, .flags = 1 << 20);
	expect_refused("only a sparse table", .length = 1, .memory_limit = 1);
	expect_refused("needs a memory_limit", .row_length = 1, .flags = TIL_PS_EVICT);
	expect_refused("summed or assigned", .length = 1, .type = TIL_PS_INT32, .optimizer.rule = TIL_PS_SGD);
	expect_refused("their type holds", .length = 1, .type = TIL_PS_INT32, .initial_mean = 3e9);
	expect_refused("initial_scale is nan", .length = 1, .initial_scale = NAN);
	expect_refused("learning_rate is -1", .length = 1, .optimizer.learning_rate = -1);
	expect_refused("Nesterov", .length = 1, .optimizer = {.rule = TIL_PS_SGD, .nesterov = true});
	expect_refused("epsilon is 0", .length = 1, .optimizer.rule = TIL_PS_ADAM);
	expect_refused("below 1", .length = 1, .optimizer = {.rule = TIL_PS_ADAM, .beta2 = 1});
	expect_refused("needs a row_length", .length = 1, .optimizer.rule = TIL_PS_ROWWISE_ADAGRAD);
	expect_refused("above 0", .length = 1, .optimizer.rule = TIL_PS_FTRL);
	expect_refused("upgrade", .length = 1, .optimizer.reserved[3] = 1);
}

Test(table_spec, a_name_is_printable_utf8_of_up_to_127_bytes)
{
	char longest[TIL_PS_NAME_MAX + 1] = {0};

	expect_ok(check((struct til_ps_table_options){.name = "../\"größe\" 表 😀", .length = 1}));
	expect_ok(check((struct til_ps_table_options){.name = memset(longest, 'a', TIL_PS_NAME_MAX - 1), .length = 1}));
	expect_refused("1 to 127", .name = memset(longest, 'a', TIL_PS_NAME_MAX), .length = 1);
	expect_refused("1 to 127", .name = "", .length = 1);
	expect_refused("UTF-8", .name = "a\nb", .length = 1);
	expect_refused("UTF-8", .name = "gr\366\337e", .length = 1);
	expect_refused("UTF-8", .name = "\355\240\200", .length = 1);
	expect_refused("UTF-8", .name = "\300\257", .length = 1);
}

Test(table_spec, a_disagreement_names_both_sides_and_the_option)
{
	struct ps_table_spec one =
	        spec_of((struct til_ps_table_options){.row_length = 8, .optimizer = rule_case(TIL_PS_SGD)});
	struct ps_table_spec other = one;

	expect_ok(ps_spec_compare(&one, "worker 0", &other, "worker 3"));
	other.options.optimizer.learning_rate = 0.1;
	other.options.memory_limit = 1 << 30;
	expect_error(ps_spec_compare(&one, "worker 0", &other, "worker 3"), -EEXIST,
	             "worker 0 has memory_limit 0 but worker 3 has memory_limit 1073741824");
	expect_ok(ps_spec_compare_stored(&one, "the checkpoint", &other, "worker 3"));
	other.options.optimizer.momentum = 0.9;
	expect_error(ps_spec_compare_stored(&one, "the checkpoint", &other, "worker 3"), -EEXIST, "momentum 0.9");
	other.options.type = TIL_PS_BFLOAT16;
	expect_error(ps_spec_compare(&one, "worker 0", &other, "worker 3"), -EEXIST,
	             "float32 but worker 3 has type bfloat16");
}

Test(table_spec, every_option_survives_its_text)
{
	struct ps_table_spec spec = spec_of((struct til_ps_table_options){.row_length = 8,
	                                                                  .type = TIL_PS_FLOAT16,
	                                                                  .consistency = TIL_PS_STALE,
	                                                                  .staleness = UINT32_MAX,
	                                                                  .flags = TIL_PS_EVICT,
	                                                                  .initializer = TIL_PS_NORMAL,
	                                                                  .initial_mean = -1.0 / 3,
	                                                                  .initial_scale = 5e-324,
	                                                                  .seed = UINT64_MAX,
	                                                                  .memory_limit = 12345,
	                                                                  .optimizer = rule_case(RULE_CASES - 1)});
	struct ps_table_spec copy = {.name = "table", .options.size = sizeof(copy.options)};

	for (const struct ps_spec_field *field = ps_spec_fields; field->name; field++) {
		char text[PS_FIELD_TEXT_MAX];

		ps_spec_field_format(&spec, field, text);
		cr_expect_not(ps_spec_field_parse(&copy, field, "1x"), "%s", field->name);
		cr_expect(ps_spec_field_parse(&copy, field, text), "%s = %s", field->name, text);
	}
	expect_ok(ps_spec_compare(&spec, "one", &copy, "its copy"));
	cr_expect(copy.options.initial_mean == -1.0 / 3 && copy.options.initial_scale == 5e-324);
	cr_expect(copy.options.seed == UINT64_MAX && copy.options.optimizer.nesterov);
}
