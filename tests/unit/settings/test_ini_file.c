#include <criterion/criterion.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tillite/settings.h>
#include <unistd.h>

static struct til_settings *settings;

static void start(void)
{
	clearenv();
}

static void finish(void)
{
	til_settings_free(settings);
}

TestSuite(ini_file, .init = start, .fini = finish);

static int load_with_flag(const char *text, size_t length, char *flag)
{
	int fd = memfd_create("settings", 0);
	char path[64], *argv[] = {"train", flag, NULL};
	int argc = flag ? 2 : 1;

	cr_assert_eq(write(fd, text, length), (ssize_t)length);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	setenv("TILLITE_CONFIG", path, 1);
	til_settings_free(settings);
	int error = til_settings_load(&argc, argv, &settings);

	close(fd);
	return error;
}

static int load_bytes(const char *text, size_t length)
{
	return load_with_flag(text, length, NULL);
}

static int load(const char *text)
{
	return load_bytes(text, strlen(text));
}

Test(ini_file, reads_the_same_however_it_was_saved)
{
	static const char *const files[] = {
	        "profile = kernel\nudp-port = 4792\n",
	        "\xef\xbb\xbf[tillite]\r\nprofile=kernel\r\n\r\nudp-port=4792",
	        "profile = kernel\rudp-port = 4792\r",
	        "[Port] # the NIC\n  PROFILE = Kernel  # for now\n\tUDP_PORT: 4792 ; not 4791\n",
	        "; it's a comment\nprofile = \"kernel\"\n\xc2\xa0udp port = '4792'\n",
	        "profile\xc2\xa0=\xc2\xa0kernel\nudp-port = 4792\xc2\xa0\n",
	};

	for (size_t i = 0; i < sizeof(files) / sizeof(files[0]); i++) {
		cr_assert_eq(load(files[i]), 0, "file %zu: %s", i, til_last_error());
		cr_expect_str_eq(til_settings_text(settings, "profile"), "kernel", "file %zu", i);
		cr_expect_eq(til_settings_number(settings, "udp-port"), 4792, "file %zu", i);
	}
}

Test(ini_file, text_stays_whole_and_eal_arguments_add_up)
{
	setenv("TILLITE_DSCP", "8", 1);
	cr_assert_eq(load("token = a#b;c\ncheckpoint-dir = \"/runs/try #2\"\neal-args = -a 00:04.0\n"
	                  "eal-args = --iova-mode=va\ndscp = 9\n"),
	             0, "%s", til_last_error());
	cr_expect_str_eq(til_settings_text(settings, "token"), "a#b;c");
	cr_expect_str_eq(til_settings_text(settings, "checkpoint-dir"), "/runs/try #2");
	cr_expect_str_eq(til_settings_text(settings, "eal-args"), "-a 00:04.0 --iova-mode=va");
	cr_expect_eq(til_settings_number(settings, "dscp"), 8, "a variable beats the file");
}

Test(ini_file, an_empty_flag_or_variable_leaves_the_setting_to_the_file)
{
	static const char file[] = "dscp = 9\nmtu = 1500\n";

	setenv("TILLITE_DSCP", "8", 1);
	setenv("TILLITE_MTU", "", 1);
	cr_assert_eq(load_with_flag(file, strlen(file), "--dscp="), 0, "%s", til_last_error());
	cr_expect_eq(til_settings_number(settings, "dscp"), 9);
	cr_expect_eq(til_settings_number(settings, "mtu"), 1500);
}

Test(ini_file, each_mistake_is_named_with_its_line)
{
	static const char *const mistakes[][2] = {
	        {"mtu = 1500\r\n\r\nprofle = local\r\n",
	         ":3: there is no setting \"profle\"; the nearest is \"profile\""},
	        {"\ndscp = 99\n", ":2: dscp must be a whole number from 0 to 63"},
	        {"mtu = 1500\nMTU = 9000\n", ":2: mtu was already set on line 1"},
	        {"[worker]\nmtu = 1500\n", ":2: there is no section [worker]"},
	        {"elastic\n", ":1: expected \"name = value\""},
	        {"token = \"abc\n", ":1: the quote is not closed"},
	        {"token = #abc\n", ":1: a comment stands where the value should"},
	        {"token = \xe2\x80\x9c"
	         "abc\xe2\x80\x9d\n",
	         ":1: the value has curly quotes"},
	        {"config = other.ini\n", ":1: one INI file cannot name another"},
	};
	char long_line[400] = "token = ";

	for (size_t i = 0; i < sizeof(mistakes) / sizeof(mistakes[0]); i++) {
		cr_expect_eq(load(mistakes[i][0]), -EINVAL, "%s", mistakes[i][0]);
		cr_expect_not_null(strstr(til_last_error(), mistakes[i][1]), "%s", til_last_error());
	}
	memset(long_line + 8, 'x', 300);
	cr_expect(load(long_line) == -EINVAL && strstr(til_last_error(), "longer than"), "%s", til_last_error());
	long_line[0] = '#';
	cr_expect_eq(load(long_line), 0, "a comment may be as long as it likes");
	cr_expect(load_bytes("\xff\xfem\0t\0u\0", 8) == -EINVAL && strstr(til_last_error(), "UTF-16"));
}

Test(ini_file, one_that_was_asked_for_must_exist)
{
	setenv("TILLITE_CONFIG", "/nonexistent/site.ini", 1);
	cr_expect_eq(til_settings_load(NULL, NULL, &settings), -ENOENT);
	cr_expect_not_null(strstr(til_last_error(), "/nonexistent/site.ini"), "%s", til_last_error());
}
