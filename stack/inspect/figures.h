/* Figures in transit: sources write them as text fields, each ended by NUL, and every kind of viewer parses that. */
#ifndef TILLITE_INSPECT_FIGURES_H
#define TILLITE_INSPECT_FIGURES_H

#include <stdio.h>
#include <tillite/attach.h>

struct til_metrics {
	FILE *out;
};

struct til_stack;

/* Takes over @p text, which came from malloc(), even on failure. */
int figures_parse(char *text, size_t length, struct til_figures **figures);
void report_stack(struct til_metrics *metrics, struct til_stack *stack, unsigned lcore);

#endif
