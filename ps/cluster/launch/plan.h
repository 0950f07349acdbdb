/* From the settings to what this process says to the scheduler, where it finds it, and whether it hosts it. */
#ifndef PS_PLAN_H
#define PS_PLAN_H

#include "cluster/scheduler/scheduler.h"

#define PS_DEFAULT_SCHEDULER "127.0.0.1:7470"

enum ps_hosting {
	PS_NEVER_HOSTS,
	PS_MAY_HOST, /* If the address is this host's, and no other process has taken it. */
	PS_MUST_HOST,
	PS_ALONE, /* The whole job, with no address. */
};

struct ps_plan {
	enum ps_hosting hosting;
	char address[288]; /* For messages. */
	char host[256];
	char port[8];
	char listen_host[256];        /* "" unless it differs. */
	const char *expected_host;    /* Whose process the scheduler should be in, for messages. */
	char stop_path[PS_PATH_SIZE]; /* Where `tillite run` would have its FIFO, or "". */
	struct ps_control_hello hello;
	struct ps_scheduler_config config;
};

/* It fills in @settings what the launcher's variables imply. */
int ps_plan_make(struct til_settings *settings, unsigned roles, struct ps_plan *plan);
/* Fill in the port that suits where the nodes turned out to be. @own_address reaches the scheduler, or is "". */
int ps_plan_choose_port(struct til_settings *settings, const struct ps_control_welcome *welcome,
                        const char *own_address);

#endif
