/* Figures in Prometheus's text format, version 0.0.4. */
#include "inspect/figures.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

/* Bounds are powers of two from 256 ns to 69 s, where the histogram's own buckets end, so the counts are exact. */
enum {
	FIRST_BOUND_BITS = 8,
	LAST_BOUND_BITS = 36
};

/* The length of the UTF-8 character at @p text, or 0 if it is not one. */
static int utf8_length(const unsigned char *text)
{
	static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
	int length = text[0] >= 0xf8 ? 0 : text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : text[0] >= 0xc0 ? 2 : 0;
	uint32_t code = text[0] & (0x7f >> length);

	if (text[0] < 0x80)
		return 1;
	for (int i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3f);
	}
	return code < least[length] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : length;
}

/* One byte that is not UTF-8 would make Prometheus refuse the whole page. */
static void put_label_value(FILE *out, const char *text)
{
	while (*text) {
		int length = utf8_length((const unsigned char *)text);

		if (!length)
			fprintf(out, "\\\\x%02x", (unsigned char)*text);
		else if (strchr("\\\"\n", *text))
			fprintf(out, "\\%c", *text == '\n' ? 'n' : *text);
		else
			fwrite(text, 1, (size_t)length, out);
		text += length ? length : 1;
	}
}

static void put_series(FILE *out, const struct til_figure *figure, const char *suffix, const char *bound)
{
	char separator = '{';

	til_background_yield();
	fprintf(out, "tillite_%s%s", figure->name, suffix);
	for (const char *const *label = figure->labels; *label; label += 2, separator = ',') {
		fprintf(out, "%c%s=\"", separator, label[0]);
		put_label_value(out, label[1]);
		fputc('"', out);
	}
	if (bound)
		fprintf(out, "%cle=\"%s\"", separator, bound);
	fputs(bound || *figure->labels ? "} " : " ", out);
}

static void put_latency(FILE *out, const struct til_figure *figure)
{
	const struct til_histogram *histogram = figure->histogram;
	unsigned bucket = 0;
	uint64_t below = 0;

	for (unsigned bits = FIRST_BOUND_BITS; bits <= LAST_BOUND_BITS; bits++) {
		char bound[32];

		while (bucket < (bits + 1 - TIL_HISTOGRAM_PRECISION_BITS) << TIL_HISTOGRAM_PRECISION_BITS)
			below += histogram->buckets[bucket++];
		snprintf(bound, sizeof(bound), "%.11g", ldexp(1e-9, (int)bits));
		put_series(out, figure, "_seconds_bucket", bound);
		fprintf(out, "%" PRIu64 "\n", below);
	}
	put_series(out, figure, "_seconds_bucket", "+Inf");
	fprintf(out, "%" PRIu64 "\n", histogram->count);
	put_series(out, figure, "_seconds_sum", NULL);
	fprintf(out, "%.9f\n", (double)histogram->sum * 1e-9);
	put_series(out, figure, "_seconds_count", NULL);
	fprintf(out, "%" PRIu64 "\n", histogram->count);
}

static void put_figure(FILE *out, const struct til_figure *figure, bool first_of_name)
{
	static const char *const types[] = {" counter", " gauge", "_seconds histogram"};

	if (first_of_name)
		fprintf(out, "# TYPE tillite_%s%s\n", figure->name, types[figure->kind]);
	if (figure->kind == TIL_FIGURE_LATENCY) {
		put_latency(out, figure);
		return;
	}
	put_series(out, figure, "", NULL);
	if (figure->kind == TIL_FIGURE_COUNTER)
		fprintf(out, "%" PRIu64 "\n", figure->count);
	else if (isnan(figure->value))
		fputs("NaN\n", out);
	else
		fprintf(out, "%.17g\n", figure->value);
}

char *til_figures_prometheus(const struct til_figures *figures)
{
	const struct til_figure *figure, *previous = NULL;
	locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
	char *text = NULL;
	size_t length;

	if (!plain)
		return NULL;
	FILE *out = open_memstream(&text, &length);
	locale_t hosts = uselocale(plain);

	for (size_t i = 0; out && (figure = til_figures_at(figures, i)); i++, previous = figure)
		put_figure(out, figure, !previous || strcmp(previous->name, figure->name) != 0);
	uselocale(hosts);
	freelocale(plain);
	if (out && fclose(out) == 0)
		return text;
	free(text);
	return NULL;
}
