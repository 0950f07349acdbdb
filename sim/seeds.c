/** @file Campaigns of seeded runs, and the last words of a process that fails in one. */
#include "model.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* NOLINTNEXTLINE(bugprone-reserved-identifier): present only under a sanitizer. */
void __sanitizer_set_death_callback(void (*callback)(void)) __attribute__((weak));

static uint64_t current_seed, last_seed;
static char last_words[80];

static void say_last_words(void)
{
	if (write(STDERR_FILENO, last_words, strlen(last_words)) >= 0)
		last_words[0] = '\0';
}

static void on_fatal_signal(int signal_number)
{
	say_last_words();
	raise(signal_number);
}

static void prepare_last_words(void)
{
	static const int fatal[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
	static bool prepared;

	if (prepared)
		return;
	prepared = true;
	atexit(say_last_words);
	if (__sanitizer_set_death_callback)
		__sanitizer_set_death_callback(say_last_words);
	for (size_t i = 0; i < sizeof(fatal) / sizeof(*fatal); i++) {
		struct sigaction action;

		if (sigaction(fatal[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL)
			sigaction(fatal[i],
			          &(struct sigaction){.sa_handler = on_fatal_signal, .sa_flags = SA_RESETHAND}, NULL);
	}
}

static uint64_t count_from_environment(const char *name, uint64_t fallback)
{
	const char *text = getenv(name);
	char *end;

	if (!text || !*text)
		return fallback;

	uint64_t count = strtoull(text, &end, 10);

	if (*end || !count || *text == '-')
		sim_die("%s is \"%s\"; it must be a whole number from 1", name, text);
	return count;
}

static uint64_t begin(uint64_t seed)
{
	current_seed = seed;
	last_words[0] = '\0';
	if (seed)
		snprintf(last_words, sizeof(last_words), "simulator: repeat this run with SIM_SEED=%" PRIu64 "\n",
		         seed);
	return seed;
}

uint64_t sim_first_seed(uint64_t runs)
{
	uint64_t only = count_from_environment("SIM_SEED", 0);
	uint64_t first = only ? only : count_from_environment("SIM_FIRST_SEED", 1);

	last_seed = only ? only : first + count_from_environment("SIM_RUNS", runs) - 1;
	prepare_last_words();
	return begin(first);
}

uint64_t sim_next_seed(void)
{
	return begin(current_seed < last_seed ? current_seed + 1 : 0);
}
