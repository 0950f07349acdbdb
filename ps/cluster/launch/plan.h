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
/* The same for a process of a job that serves checkpoints. */
int ps_plan_make_serving(struct til_settings *settings, unsigned roles, struct ps_plan *plan);
/* The IP address at which other hosts reach the scheduler, if it is one of this host's. Otherwise "". */
void ps_plan_listening_address(const struct ps_plan *plan, char ip[PS_ADDRESS_SIZE]);
/*
 * Set `profile`, `interface` or `address`, if the user has not, now that it is known whether the job spans hosts.
 * @own_address is the local IP address of the connection to the scheduler, or "".
 */
int ps_plan_choose_port(struct til_settings *settings, const struct ps_control_welcome *welcome,
                        const char *own_address);
/* Call it after ps_plan_choose_port(). */
bool ps_plan_has_network_port(const struct til_settings *settings);

#endif
