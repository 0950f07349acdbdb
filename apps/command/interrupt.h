/* Stopping a command that runs until it is told to. */
#ifndef TILLITE_COMMAND_INTERRUPT_H
#define TILLITE_COMMAND_INTERRUPT_H

#include <signal.h>
#include <stdint.h>

extern volatile sig_atomic_t interrupted;

/* Let Ctrl-C, SIGTERM and a hang-up set `interrupted`, and a closed pipe fail the write. */
void catch_interruptions(void);
void sleep_ns(uint64_t nanoseconds);

#endif
