#include "doctor/text.h"

#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	SCRATCH_COUNT = 32,
	SCRATCH_BYTES = 8192
};

static char *scratch(void)
{
	static char buffers[SCRATCH_COUNT][SCRATCH_BYTES];
	static unsigned next;

	return buffers[next++ % SCRATCH_COUNT];
}

const char *text_of(const char *format, ...)
{
	char text[SCRATCH_BYTES];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	return memcpy(scratch(), text, strlen(text) + 1);
}

const char *read_text(const char *path)
{
	FILE *file = fopen(path, "re");

	if (!file)
		return NULL;
	char *text = scratch();
	size_t length = fread(text, 1, SCRATCH_BYTES - 1, file);
	bool failed = ferror(file);

	fclose(file);
	text[length - (length && text[length - 1] == '\n')] = '\0';
	return failed ? NULL : text;
}

long long read_number(const char *path)
{
	const char *text = read_text(path);

	return text && *text ? strtoll(text, NULL, 10) : -1;
}

const char *shell_word(const char *word)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@";
	char quoted[SCRATCH_BYTES - 2] = "";
	size_t used = 0;

	if (*word && !word[strspn(word, plain)])
		return word;
	for (; *word && used + 5 < sizeof(quoted); word++)
		used += (size_t)snprintf(quoted + used, sizeof(quoted) - used, *word == '\'' ? "'\\'%c" : "%c", *word);
	return text_of("'%s'", quoted);
}

const char *ip_text(const struct til_address *address)
{
	if (til_address_is_ipv4(address))
		return inet_ntop(AF_INET, address->ip + 12, scratch(), SCRATCH_BYTES);
	return inet_ntop(AF_INET6, address->ip, scratch(), SCRATCH_BYTES);
}
