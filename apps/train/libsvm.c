#include "libsvm.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
	FIRST_CAPACITY = 256 << 10,
	LINE_MAX_BYTES = 256 << 20,
	QUOTE_MAX_BYTES = 40,
};

int libsvm_open(struct libsvm *reader, const char *path)
{
	*reader = (struct libsvm){.buffer = malloc(FIRST_CAPACITY + 1), .capacity = FIRST_CAPACITY};
	return reader->buffer ? input_open(&reader->input, path) : til_fail(-ENOMEM, "out of memory");
}

void libsvm_close(struct libsvm *reader)
{
	input_close(&reader->input);
	free(reader->buffer);
}

int libsvm_rewind(struct libsvm *reader)
{
	*reader = (struct libsvm){.input = reader->input, .buffer = reader->buffer, .capacity = reader->capacity};
	return input_rewind(&reader->input);
}

/* Lines */

static int grow(struct libsvm *reader)
{
	if (reader->capacity >= LINE_MAX_BYTES)
		return til_fail(-EBADMSG, "%s:%" PRIu64 ": the line is longer than the limit of %d MiB",
		                reader->input.path, reader->line_number + 1, LINE_MAX_BYTES >> 20);

	char *grown = realloc(reader->buffer, 2 * reader->capacity + 1);

	if (!grown)
		return til_fail(-ENOMEM, "no memory for a line of %s", reader->input.path);
	reader->buffer = grown;
	reader->capacity *= 2;
	return 0;
}

static int refill(struct libsvm *reader)
{
	size_t kept = reader->end - reader->begin;
	int status = kept == reader->capacity ? grow(reader) : 0;

	if (status)
		return status;
	memmove(reader->buffer, reader->buffer + reader->begin, kept);

	ssize_t got = input_read(&reader->input, reader->buffer + kept, reader->capacity - kept);

	if (got < 0)
		return (int)got;
	reader->begin = 0;
	reader->end = kept + (size_t)got;
	reader->at_end = reader->end < reader->capacity;
	reader->buffer[reader->end] = 0;

	const char *kind = reader->line_number ? NULL : input_foreign_kind(reader->buffer, reader->end);

	if (kind || memchr(reader->buffer + kept, 0, (size_t)got))
		return til_fail(-EBADMSG, "%s is not LIBSVM text: it is %s", reader->input.path,
		                kind ? kind : "binary or damaged, as it holds a zero byte");
	return 0;
}

/* A line ends with LF, CRLF or CR. Returns 1, or 0 at the end of the file. */
static int next_line(struct libsvm *reader)
{
	for (;;) {
		char *line = reader->buffer + reader->begin;
		size_t left = reader->end - reader->begin, length = left ? strcspn(line, "\r\n") : 0;

		if (reader->at_end && !left)
			return 0;
		if (reader->at_end || length + 1 < left) {
			size_t ending = length == left ? 0 : line[length] == '\r' && line[length + 1] == '\n' ? 2 : 1;

			line[length] = 0;
			reader->begin += length + ending;
			reader->line_number++;
			reader->rest = line;
			return 1;
		}

		int status = refill(reader);

		if (status)
			return status;
	}
}

/* Words */

/* The bytes of the blank at @text, or 0. No-break spaces and byte order marks, which editors leave, count too. */
static size_t blank_length(const char *text)
{
	if (*text == ' ' || *text == '\t' || *text == '\f' || *text == '\032')
		return 1;
	if ((unsigned char)*text < 0x80)
		return 0;
	return !strncmp(text, "\302\240", 2) ? 2 : !strncmp(text, "\357\273\277", 3) ? 3 : 0;
}

static bool ends_word(const char *text)
{
	return !*text || *text == '#' || blank_length(text);
}

/* Returns false if only a comment or nothing is left. */
static bool find_word(struct libsvm *reader)
{
	for (size_t length; (length = blank_length(reader->rest));)
		reader->rest += length;
	return !ends_word(reader->rest);
}

static int word_length(const char *word)
{
	int length = 0;

	while (!ends_word(word + length))
		length++;
	return length;
}

static int refuse_word(const struct libsvm *reader, const char *fault)
{
	int length = word_length(reader->rest);

	return til_fail(-EBADMSG, "%s:%" PRIu64 ": \"%.*s%s\" %s", reader->input.path, reader->line_number,
	                length < QUOTE_MAX_BYTES ? length : QUOTE_MAX_BYTES, reader->rest,
	                length > QUOTE_MAX_BYTES ? "..." : "", fault);
}

/* Most numbers are a few plain digits, which one division converts exactly and far sooner than strtod(). */
static double parse_number(char *text, char **end)
{
	enum {
		EXACT_DIGITS = 15
	};
	char *at = text + (*text == '-' || *text == '+');
	uint64_t digits = 0, divisor = 1;
	int count = 0;

	for (; isdigit((unsigned char)*at); at++, count++)
		digits = digits * 10 + (uint64_t)(*at - '0');
	if (*at == '.')
		for (at++; isdigit((unsigned char)*at); at++, count++, divisor *= 10)
			digits = digits * 10 + (uint64_t)(*at - '0');
	if (!count || count > EXACT_DIGITS || !ends_word(at))
		return strtod(text, end);
	*end = at;
	return (*text == '-' ? -1 : 1) * (double)digits / (double)divisor;
}

int libsvm_next_example(struct libsvm *reader, double *label)
{
	int status;
	char *end;

	while ((status = next_line(reader)) == 1 && !find_word(reader))
		;
	if (status != 1)
		return status;
	*label = parse_number(reader->rest, &end);
	if (*end == ',')
		return refuse_word(reader, "has a comma; an example takes one label, and blanks between its features");
	if (*end == ':')
		return refuse_word(reader, "is a feature; the line must start with a label");
	if (!ends_word(end) || !isfinite(*label))
		return refuse_word(reader, "is not a label; a line reads `label index:value index:value ...`");
	reader->rest = end;
	return 1;
}

int libsvm_next_feature(struct libsvm *reader, uint64_t *index, float *value)
{
	while (find_word(reader) && (*reader->rest | ' ') == 'q' && !strncasecmp(reader->rest, "qid:", 4))
		reader->rest += word_length(reader->rest);
	if (ends_word(reader->rest))
		return 0;

	char *end = reader->rest;
	bool too_large = false;

	for (*index = 0; isdigit((unsigned char)*end); end++)
		too_large |=
		        __builtin_mul_overflow(*index, 10, index) || __builtin_add_overflow(*index, *end - '0', index);
	if (end == reader->rest || *end != ':')
		return refuse_word(reader, "is not index:value, with a whole index that is not negative");
	if (too_large || *index == LIBSVM_RESERVED_INDEX)
		return refuse_word(reader, "has an index past the limit of 2^64 - 2");
	if (ends_word(end + 1))
		return refuse_word(reader, "has no value; is the file truncated?");

	double number = parse_number(end + 1, &end);

	if (*end == ',')
		return refuse_word(reader, "has a comma; write decimals with a point, and blanks between features");
	if (!ends_word(end) || !(fabs(number) <= FLT_MAX))
		return refuse_word(reader, "has a value that is no finite number");
	*value = (float)number;
	reader->rest = end;
	return 1;
}
