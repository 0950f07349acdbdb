/* Works out from the settings what this process tells the scheduler, where to find it, and whether to host it. */
#ifndef PS_PLAN_H
#define PS_PLAN_H

#include "cluster/scheduler/scheduler.h"

#define PS_DEFAULT_SCHEDULER "127.0.0.1:7470"

enum ps_hosting {
	PS_NEVER_HOSTS,
	PS_MAY_HOST, /* If the address is this host's, and no other process has taken it. */
	PS_MUST_HOST,
	PS_ALONE, /* This process is the whole job, and listens on no address. */
};

struct ps_plan {
	enum ps_hosting hosting;
	char address[288]; /* For messages. */
	char host[256];
	char port[8];
	char listen_host[256];            /* `scheduler-listen`, or "" to listen on `host`. */
	const char *expected_host;        /* Which node should host the scheduler, for errors. */
	char launcher_path[PS_PATH_SIZE]; /* The FIFO for requests from `tillite run`, or "". */
	struct ps_control_hello hello;
	struct ps_scheduler_config config;
};

/* Also fills in the @settings that the launcher's variables imply. */
int ps_plan_make(struct til_settings *settings, unsigned roles, struct ps_plan *plan);
/*
 * Set `profile`, `interface` or `address`, if the user has not, now that it is known whether the job spans hosts.
 * @own_address is the local IP address of the connection to the scheduler, or "".
 */
int ps_plan_choose_port(struct til_settings *settings, const struct ps_control_welcome *welcome,
                        const char *own_address);

#endif
