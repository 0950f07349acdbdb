/* The command line of tillite-train. */
#ifndef TRAIN_OPTIONS_H
#define TRAIN_OPTIONS_H

#include <tillite/settings.h>

struct options {
	struct til_settings *settings;
	const char *idx;
	const char *libsvm;
	const char *test;
	uint64_t epochs;
	uint64_t steps; /* Stop after this many. */
	uint64_t batch; /* Examples per step, over all workers. */
	uint64_t hidden;
	uint64_t seed;
	double learning_rate; /* 0 if it is to follow from the data. */
	double l1;
	double l2;
	bool deterministic;
	bool help;
};

/* Free the settings even if it fails. */
int options_parse(int argc, char **argv, struct options *options);
void options_print_help(void);

#endif
