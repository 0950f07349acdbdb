/* The registered sources of metrics, and collecting from all of them for a scrape. */
#include "inspect/figures.h"
#include "inspect/state.h"

#include <errno.h>
#include <stdlib.h>

void inspector_watch_stack(struct inspector *inspector, unsigned lcore, struct til_stack *stack)
{
	pthread_mutex_lock(&inspector->sources_lock);
	inspector->stacks[lcore] = stack;
	pthread_mutex_unlock(&inspector->sources_lock);
}

int inspector_add_source(struct inspector *inspector, til_metrics_source_fn *source, void *context)
{
	struct source *added = malloc(sizeof(*added)), **last = &inspector->sources;

	if (!added)
		return til_fail(-ENOMEM, "no memory for a source of metrics");
	*added = (struct source){source, context, NULL};
	pthread_mutex_lock(&inspector->sources_lock);
	while (*last)
		last = &(*last)->next;
	*last = added;
	pthread_mutex_unlock(&inspector->sources_lock);
	return 0;
}

void inspector_remove_source(struct inspector *inspector, til_metrics_source_fn *source, void *context)
{
	struct source **link = &inspector->sources;

	pthread_mutex_lock(&inspector->sources_lock);
	while (*link && ((*link)->report != source || (*link)->context != context))
		link = &(*link)->next;
	struct source *removed = *link;

	if (removed)
		*link = removed->next;
	pthread_mutex_unlock(&inspector->sources_lock);
	free(removed);
}

int inspector_gather(struct inspector *inspector, char **text, size_t *length)
{
	const char *identity[] = {"name",    inspector->self.name, "address", inspector->address,
	                          "version", til_version(),        NULL};
	struct til_metrics metrics = {open_memstream(text, length)};

	if (!metrics.out)
		return til_fail(-ENOMEM, "no memory for the figures");
	til_metrics_gauge(&metrics, "process_info", identity, 1);
	pthread_mutex_lock(&inspector->sources_lock);
	for (unsigned lcore = 0; lcore < inspector->lcores; lcore++)
		if (inspector->stacks[lcore])
			report_stack(&metrics, inspector->stacks[lcore], lcore);
	for (const struct source *source = inspector->sources; source; source = source->next)
		source->report(source->context, &metrics);
	pthread_mutex_unlock(&inspector->sources_lock);
	bool failed = ferror(metrics.out);

	if (fclose(metrics.out) == 0 && !failed)
		return 0;
	free(*text);
	*text = NULL;
	return til_fail(-ENOMEM, "no memory for the figures");
}

static void visit_figure(const struct til_figure *figure, inspector_figure_fn *visit, void *context)
{
	static const struct {
		const char *name;
		double share;
	} quantiles[] = {{"p50_ns", 0.5}, {"p99_ns", 0.99}, {"p999_ns", 0.999}};
	char key[256], longer[sizeof(key) + 16];

	snprintf(key, sizeof(key), "%s", figure->name);
	for (const char *const *label = figure->labels; *label; label++) {
		append_plain(key, sizeof(key), "/", "/");
		append_plain(key, sizeof(key), *label, LETTERS_AND_DIGITS);
	}
	if (figure->kind == TIL_FIGURE_COUNTER) {
		visit(context, key, figure->count);
	} else if (figure->kind == TIL_FIGURE_GAUGE) {
		/* Telemetry has whole numbers only, in which a time in seconds would always read 0. */
		if (figure->value >= 0 && figure->value < 0x1p64 && !strstr(figure->name, "_seconds"))
			visit(context, key, (uint64_t)figure->value);
	} else {
		for (size_t i = 0; i < sizeof(quantiles) / sizeof(quantiles[0]); i++) {
			snprintf(longer, sizeof(longer), "%s/%s", key, quantiles[i].name);
			visit(context, longer, til_histogram_quantile(figure->histogram, quantiles[i].share));
		}
	}
}

int inspector_each_figure(struct inspector *inspector, inspector_figure_fn *visit, void *context)
{
	struct til_figures *figures = NULL;
	size_t length;
	char *text;
	int error = inspector_gather(inspector, &text, &length);

	if (!error)
		error = figures_parse(text, length, &figures);
	for (size_t i = 0; til_figures_at(figures, i); i++)
		visit_figure(til_figures_at(figures, i), visit, context);
	til_figures_free(figures);
	return error;
}
