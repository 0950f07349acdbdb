#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>
#include <tillite/address.h>

Test(address, every_form_reads_and_prints_with_its_port)
{
	static const char *const forms[][2] = {
	        {"192.0.2.1", "192.0.2.1:4791"},        {"192.0.2.1:65535", "192.0.2.1:65535"},
	        {"2001:DB8::1", "[2001:db8::1]:4791"},  {"[2001:db8::1]", "[2001:db8::1]:4791"},
	        {"[2001:db8::1]:1", "[2001:db8::1]:1"}, {"::ffff:192.0.2.1", "192.0.2.1:4791"},
	};

	for (size_t i = 0; i < sizeof(forms) / sizeof(*forms); i++) {
		struct til_address address;
		char text[TIL_ADDRESS_TEXT_MAX];

		cr_assert_eq(til_address_parse(forms[i][0], &address), 0, "%s", til_last_error());
		cr_expect_str_eq(til_address_format(&address, text), forms[i][1]);
	}
}

Test(address, anything_else_is_refused_and_quoted)
{
	static const char *const wrong[] = {
	        "",       "host",     "192.0.2",      "192.0.2.256",     "192.0.2.1:",           "192.0.2.1:0", "[::1",
	        "[::1]x", "[::1]:-1", "192.0.2.1/24", "192.0.2.1:65536", "192.0.2.1:4294972087", ":4791",
	};

	for (size_t i = 0; i < sizeof(wrong) / sizeof(*wrong); i++) {
		struct til_address address;

		cr_expect_eq(til_address_parse(wrong[i], &address), -EINVAL, "'%s' was accepted", wrong[i]);
		cr_expect(strstr(til_last_error(), wrong[i]), "%s", til_last_error());
	}
}
