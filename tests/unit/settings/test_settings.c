#include "settings/table.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct til_settings *settings;

static void start(void)
{
	clearenv();
	setenv("TILLITE_CONFIG", "/dev/null", 1);
}

static void finish(void)
{
	til_settings_free(settings);
}

TestSuite(settings, .init = start, .fini = finish);

static void expect_error(const char *words)
{
	cr_expect_not_null(strstr(til_last_error(), words), "\"%s\" should say \"%s\"", til_last_error(), words);
}

Test(settings, flags_are_taken_out_and_the_rest_keeps_its_order)
{
	char *argv[] = {"train",    "--epochs",       "3",  "--mtu",  "1500", "--elastic", "data",
	                "--no-ecn", "--timeout=1.5s", "--", "--vlan", "7",    NULL};
	const char *rest[] = {"train", "--epochs", "3", "data", "--", "--vlan", "7"};
	int argc = 12;

	cr_assert_eq(til_settings_load(&argc, argv, &settings), 0, "%s", til_last_error());
	cr_assert_eq(argc, 7, "five words were settings");
	for (int i = 0; i < argc; i++)
		cr_expect_str_eq(argv[i], rest[i]);
	cr_expect_null(argv[argc], "argv still ends with NULL");
	cr_expect_eq(til_settings_number(settings, "mtu"), 1500);
	cr_expect_eq(til_settings_number(settings, "elastic"), 1);
	cr_expect_eq(til_settings_number(settings, "ecn"), 0);
	cr_expect_eq(til_settings_number(settings, "timeout"), 1500000000);
	cr_expect_not(til_settings_given(settings, "vlan"), "what follows -- is another program's");
}

Test(settings, a_flag_beats_a_variable_which_beats_the_fallback)
{
	char *argv[] = {"train", "--dscp", "10", NULL};
	int argc = 3;

	setenv("TILLITE_DSCP", "20", 1);
	setenv("TILLITE_PROFILE", " Kernel\r", 1);
	setenv("TILLITE_LCORES", "", 1);
	setenv("DMLC_INTERFACE", "ib0", 1);
	cr_assert_eq(til_settings_load(&argc, argv, &settings), 0, "%s", til_last_error());
	cr_expect_eq(til_settings_number(settings, "dscp"), 10);
	cr_expect_str_eq(til_settings_text(settings, "profile"), "kernel");
	cr_expect_eq(til_settings_number(settings, "lcores"), 1, "an empty variable is no variable");
	cr_expect_str_eq(til_settings_place(settings, "interface"), "DMLC_INTERFACE");
	til_settings_free(settings);

	setenv("TILLITE_INTERFACE", "eth0, eth1", 1);
	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	cr_expect_str_eq(til_settings_text(settings, "interface"), "eth0,eth1");
}

Test(settings, a_child_sees_what_was_exported_and_a_copy_stands_alone)
{
	struct til_settings *original;

	cr_assert_eq(til_settings_load(NULL, NULL, &original), 0);
	cr_assert_eq(til_settings_set(original, "checkpoint-every", "10 min"), 0, "%s", til_last_error());
	cr_assert_eq(til_settings_copy(original, &settings), 0);
	til_settings_free(original);
	cr_assert_eq(til_settings_export(settings), 0);
	til_settings_free(settings);

	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	cr_expect_eq(til_settings_number(settings, "checkpoint-every"), INT64_C(600000000000));
	cr_expect_null(getenv("TILLITE_DSCP"), "defaults stay out of the environment");
}

Test(settings, a_misspelt_name_gets_the_nearest_one)
{
	setenv("TILLITE_INTERFCAE", "eth0", 1);
	cr_assert_eq(til_settings_load(NULL, NULL, &settings), -EINVAL);
	expect_error("TILLITE_INTERFCAE is not a setting; the nearest is TILLITE_INTERFACE");

	til_settings_unknown_flag("--epoch=3", (const char *[]){"idx", "--epochs", NULL});
	expect_error("no option --epoch; the nearest is --epochs");
	til_settings_unknown_flag("--num-workers", NULL);
	expect_error("the nearest is --workers");
}

Test(settings, a_wrong_value_is_refused_with_its_place_and_changes_nothing)
{
	static const char *const wrong[][3] = {
	        {"dscp", "64", "from 0 to 63"},
	        {"dscp", "-1", "from 0 to 63"},
	        {"dscp", "1.5", "whole number"},
	        {"lcores", "18446744073709551617", "from 1 to 64"},
	        {"memory", "512", "from 8M to 1T"},
	        {"timeout", "1,5s", "a time"},
	        {"timeout", "99999999999999999999d", "a time"},
	        {"profile", "mlx", "auto|local|kernel|mlx5|custom"},
	        {"ecn", "maybe", "on or off"},
	        {"address", "192.0.2.2/33", "192.0.2.2/24"},
	        {"address", "192.0.2/24", "192.0.2.2/24"},
	        {"gateway", "192.0.2.1/24", "192.0.2.1"},
	        {"scheduler", "node0", "a host and a port"},
	        {"scheduler", "::1:7470", "a host and a port"},
	        {"cores", "7-4", "such as 4-7"},
	        {"interface", "../eth0", "ip link"},
	};

	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0);
	for (size_t i = 0; i < sizeof(wrong) / sizeof(wrong[0]); i++) {
		cr_expect_eq(til_settings_set(settings, wrong[i][0], wrong[i][1]), -EINVAL, "%s", wrong[i][1]);
		for (int word = 0; word < 3; word++)
			expect_error(wrong[i][word]);
		cr_expect_not(til_settings_given(settings, wrong[i][0]));
	}
}

Test(settings, a_flag_does_not_swallow_the_next_one_as_its_value)
{
	char *argv[] = {"train", "--eal-args", "--no-huge", "--pcap", "--epochs", "3", NULL};
	int argc = 6;

	cr_assert_eq(til_settings_load(&argc, argv, &settings), -EINVAL);
	expect_error("--pcap needs a value");
}

Test(settings, sizes_and_times_read_as_people_write_them)
{
	int64_t value;

	cr_expect(!til_parse_size("1.5GiB", &value) && value == INT64_C(3) << 29);
	cr_expect(!til_parse_size("64 kb", &value) && value == 65536);
	cr_expect(!til_parse_duration("30", &value) && value == INT64_C(30000000000));
	cr_expect(!til_parse_duration(".25ms", &value) && value == 250000);
	cr_expect_eq(til_parse_size("", &value), -EINVAL);
	cr_expect_eq(til_parse_size("9000000T", &value), -EINVAL, "it would overflow");
}

Test(settings, every_limit_in_the_table_is_a_valid_value)
{
	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	for (const struct setting *row = settings_table; row < settings_table + settings_count; row++) {
		cr_expect_eq(setting_find(row->name, strlen(row->name)), row, "%s is in the table twice", row->name);
		if (!row->least)
			continue;
		cr_expect_eq(til_settings_set(settings, row->name, row->least), 0, "%s", til_last_error());
		cr_expect_eq(til_settings_set(settings, row->name, row->most), 0, "%s", til_last_error());
	}
}
