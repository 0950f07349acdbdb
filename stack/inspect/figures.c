#include "inspect/figures.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/background.h>

/* A metric is encoded as fields: its kind and name, its value, its labels' names and values, and an empty field. */
static const char kind_letters[] = "cgl";

struct til_figures {
	char *text;
	const char **labels;
	size_t count;
	struct til_figure items[];
};

/* Names are for programs, so whatever Prometheus would refuse in one becomes '_'. */
static void put_name(FILE *out, const char *name)
{
	static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

	if (*name <= '9' && *name >= '0')
		fputc('_', out);
	do
		fputc(*name && strchr(allowed, *name) ? *name : '_', out);
	while (*name && *++name);
	fputc('\0', out);
}

static void begin_figure(struct til_metrics *metrics, enum til_figure_kind kind, const char *name)
{
	til_background_yield();
	fputc(kind_letters[kind], metrics->out);
	put_name(metrics->out, name);
}

static void end_figure(struct til_metrics *metrics, const char *const *labels)
{
	fputc('\0', metrics->out);
	for (; labels && labels[0] && labels[1]; labels += 2) {
		put_name(metrics->out, labels[0]);
		fwrite(labels[1], 1, strlen(labels[1]) + 1, metrics->out);
	}
	fputc('\0', metrics->out);
}

void til_metrics_counter(struct til_metrics *metrics, const char *name, const char *const *labels, uint64_t value)
{
	begin_figure(metrics, TIL_FIGURE_COUNTER, name);
	fprintf(metrics->out, "%" PRIu64, value);
	end_figure(metrics, labels);
}

void til_metrics_gauge(struct til_metrics *metrics, const char *name, const char *const *labels, double value)
{
	uint64_t bits;

	memcpy(&bits, &value, sizeof(bits));
	begin_figure(metrics, TIL_FIGURE_GAUGE, name);
	fprintf(metrics->out, "%" PRIu64, bits);
	end_figure(metrics, labels);
}

void til_metrics_latency(struct til_metrics *metrics, const char *name, const char *const *labels,
                         const struct til_histogram *histogram)
{
	begin_figure(metrics, TIL_FIGURE_LATENCY, name);
	fprintf(metrics->out, "%" PRIu64, til_counter_read(&histogram->sum));
	for (unsigned bucket = 0; bucket < TIL_HISTOGRAM_BUCKETS; bucket++) {
		uint64_t count = til_counter_read(&histogram->buckets[bucket]);

		if (count)
			fprintf(metrics->out, " %u %" PRIu64, bucket, count);
	}
	end_figure(metrics, labels);
}

/* The count is summed here, so that it agrees with the buckets although they changed while they were read. */
static struct til_histogram *parse_histogram(char *text)
{
	struct til_histogram *histogram = calloc(1, sizeof(*histogram));

	if (!histogram)
		return NULL;
	histogram->sum = strtoull(text, &text, 10);
	for (;;) {
		unsigned long bucket = strtoul(text, &text, 10);
		uint64_t count = strtoull(text, &text, 10);

		if (!count || bucket >= TIL_HISTOGRAM_BUCKETS)
			return histogram;
		histogram->buckets[bucket] = count;
		histogram->count += count;
	}
}

static int parse_value(struct til_figure *figure, char *text)
{
	uint64_t number = strtoull(text, NULL, 10);

	if (figure->kind == TIL_FIGURE_COUNTER) {
		figure->count = number;
		figure->value = (double)number;
	} else if (figure->kind == TIL_FIGURE_GAUGE) {
		memcpy(&figure->value, &number, sizeof(number));
	} else {
		figure->histogram = parse_histogram(text);
		if (!figure->histogram)
			return -ENOMEM;
	}
	return 0;
}

/* The text ends with a NUL, so every field does. Past the end, fields are empty. */
static char *next_field(char **at, char *end)
{
	char *field = *at < end ? *at : end - 1;

	*at = field + strlen(field) + 1;
	return field;
}

static int parse_all(struct til_figures *figures, char *at, char *end)
{
	const char **label = figures->labels;

	while (at < end) {
		struct til_figure *figure = &figures->items[figures->count];
		const char *head = next_field(&at, end);
		const char *kind = *head ? strchr(kind_letters, *head) : NULL;

		if (!kind)
			return -EPROTO;
		til_background_yield();
		figure->name = head + 1;
		figure->kind = (enum til_figure_kind)(kind - kind_letters);
		figure->labels = label;
		figures->count++;
		if (parse_value(figure, next_field(&at, end)))
			return -ENOMEM;
		for (const char *name; *(name = next_field(&at, end));) {
			*label++ = name;
			*label++ = next_field(&at, end);
		}
		*label++ = NULL;
	}
	return 0;
}

/* Figures of one name keep the order in which they were reported. */
static int by_name(const void *left, const void *right)
{
	const struct til_figure *a = left, *b = right;
	int order = strcmp(a->name, b->name);

	return order ? order : (a->name > b->name) - (a->name < b->name);
}

int figures_parse(char *text, size_t length, struct til_figures **figures)
{
	size_t fields = 0;

	for (size_t at = 0; at < length; at++)
		fields += !text[at];
	struct til_figures *parsed = calloc(1, sizeof(*parsed) + (fields / 3 + 1) * sizeof(struct til_figure));

	if (!parsed) {
		free(text);
		return til_fail(-ENOMEM, "no memory for the figures");
	}
	parsed->text = text;
	parsed->labels = calloc(fields + 3, sizeof(*parsed->labels));
	int error = parsed->labels ? 0 : -ENOMEM;

	if (!error && length)
		error = text[length - 1] ? -EPROTO : parse_all(parsed, text, text + length);
	if (error) {
		til_figures_free(parsed);
		return til_fail(error, "cannot read the figures: %s", strerror(-error));
	}
	qsort(parsed->items, parsed->count, sizeof(parsed->items[0]), by_name);
	*figures = parsed;
	return 0;
}

const struct til_figure *til_figures_at(const struct til_figures *figures, size_t index)
{
	return figures && index < figures->count ? &figures->items[index] : NULL;
}

void til_figures_free(struct til_figures *figures)
{
	if (!figures)
		return;
	for (size_t i = 0; i < figures->count; i++)
		free((void *)figures->items[i].histogram);
	free((void *)figures->labels);
	free(figures->text);
	free(figures);
}
