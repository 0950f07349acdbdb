#include "interrupt.h"

#include <time.h>

volatile sig_atomic_t interrupted;

static void note_interruption(int signal_number)
{
	interrupted = signal_number;
}

void catch_interruptions(void)
{
	struct sigaction action = {.sa_handler = note_interruption};

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	sigaction(SIGHUP, &action, NULL);
	signal(SIGPIPE, SIG_IGN);
}

void sleep_ns(uint64_t nanoseconds)
{
	nanosleep(&(struct timespec){(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)}, NULL);
}
