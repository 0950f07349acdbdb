/* The subcommands of `tillite`. Each gets its own name as argv[0] and returns the exit status. */
#ifndef TILLITE_COMMANDS_H
#define TILLITE_COMMANDS_H

/* As the shell has them. */
enum {
	EXIT_USAGE = 2,
	EXIT_CANNOT_RUN = 126,
	EXIT_NOT_FOUND = 127,
	EXIT_BY_SIGNAL = 128 /* Plus the signal's number. */
};

int command_run(int argc, char **argv);
int command_drain(int argc, char **argv);
int command_checkpoint(int argc, char **argv);
int command_perf(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_top(int argc, char **argv);
int command_capture(int argc, char **argv);
int command_setup(int argc, char **argv);
int command_verbs(int argc, char **argv);

#endif
