#ifndef TILLITE_COMMAND_CHECKS_H
#define TILLITE_COMMAND_CHECKS_H

#include "doctor/findings.h"
#include "doctor/machine.h"

#include <tillite/engine.h>

struct host_check {
	struct machine *machine;
	struct findings *findings;
	const char *profile;
	bool mlx5;
	bool production; /* DPDK drives a real card, so tuning matters. */
	char setup[512]; /* The command that prepares this host. */
};

void check_tuning(const struct host_check *host);
void check_sockets(const struct host_check *host);
/* Everything that can be told without opening a port. If `auto` would fall back to udp, that is set in @p settings. */
void check_host(struct machine *machine, struct til_settings *settings, struct findings *findings);
/* Open the ports as a job would. NULL after a failure, which is reported. */
struct til_engine *check_port(const struct til_settings *settings, struct findings *findings);
void check_path(struct til_engine *engine, const struct til_address *peer, struct findings *findings);
/* Answer other doctors until a signal comes. */
void answer_peers(struct til_engine *engine);

#endif
