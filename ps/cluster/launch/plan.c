#include "cluster/launch/plan.h"

#include "cluster/launch/launcher.h"
#include "cluster/sockets.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

static uint32_t count_or_any(const struct til_settings *settings, const char *name)
{
	return til_settings_given(settings, name) ? (uint32_t)til_settings_number(settings, name) : PS_ANY_RANK;
}

static void describe_process(struct ps_control_hello *hello)
{
	FILE *boot_id = fopen("/proc/sys/kernel/random/boot_id", "re");
	struct utsname system = {0};
	struct stat network;

	uname(&system);
	snprintf(hello->hostname, sizeof(hello->hostname), "%s", system.nodename);
	if (!boot_id || !fgets(hello->machine, sizeof(hello->machine), boot_id))
		memcpy(hello->machine, hello->hostname, sizeof(hello->machine));
	if (boot_id)
		fclose(boot_id);
	if (!stat("/proc/self/ns/net", &network))
		hello->network = network.st_ino;
	hello->pid = (uint32_t)getpid();
}

static int read_policy(const struct til_settings *settings, struct ps_checkpoint_policy *policy)
{
	const char *dir = til_settings_text(settings, "checkpoint-dir");
	char here[PS_PATH_SIZE] = "";

	policy->every_ns = ps_setting_ns(settings, "checkpoint-every");
	policy->timeout_ns = ps_setting_ns(settings, "checkpoint-timeout");
	policy->keep = (uint32_t)til_settings_number(settings, "checkpoint-keep");
	policy->incremental = til_settings_number(settings, "checkpoint-incremental");
	if (!*dir && policy->incremental)
		return til_fail(-EINVAL, "`checkpoint-incremental` needs a `checkpoint-dir`");
	if (!*dir)
		return policy->every_ns ? til_fail(-EINVAL, "`checkpoint-every` needs a `checkpoint-dir`") : 0;
	if (*dir != '/' && !getcwd(here, sizeof(here)))
		return til_fail(-errno, "cannot find the current folder, for `checkpoint-dir`: %s", strerror(errno));
	if (snprintf(policy->dir, PS_PATH_SIZE, "%s%s%s", here, *here ? "/" : "", dir) >= PS_PATH_SIZE)
		return til_fail(-ENAMETOOLONG, "`checkpoint-dir` is too long a path");
	return 0;
}

static int make_hello(const struct til_settings *settings, unsigned roles, struct ps_control_hello *hello)
{
	const char *token = til_settings_text(settings, "token");

	if (!roles || (roles > PS_ALL_ROLES && roles != TIL_PS_READER))
		return til_fail(-EINVAL, "%#x is not a set of roles", roles);
	if (strlen(token) >= sizeof(hello->token))
		return til_fail(-EINVAL, "`token` is longer than %zu bytes", sizeof(hello->token) - 1);
	if (til_settings_number(settings, "workers") > PS_MAX_WORKERS ||
	    til_settings_number(settings, "servers") > PS_MAX_SERVERS)
		return til_fail(-EINVAL, "a job has at most %u workers and %u servers", PS_MAX_WORKERS, PS_MAX_SERVERS);
	snprintf(hello->token, sizeof(hello->token), "%s", token);
	describe_process(hello);
	hello->roles = roles;
	hello->rank = roles == TIL_PS_SCHEDULER ? PS_ANY_RANK : count_or_any(settings, "rank");
	hello->workers = count_or_any(settings, "workers");
	hello->servers = count_or_any(settings, "servers");
	hello->lcores = (uint32_t)til_settings_number(settings, "lcores");
	hello->replicas =
	        til_settings_given(settings, "replicas") ? (uint32_t)til_settings_number(settings, "replicas") : 0;
	hello->join_timeout_ns = ps_setting_ns(settings, "join-timeout");
	if (roles & TIL_PS_SERVER && !hello->servers)
		return til_fail(-EINVAL, "this process is a server and %s says that the job has none",
		                til_settings_place(settings, "servers"));
	return read_policy(settings, &hello->checkpoints);
}

static int make_config(const struct til_settings *settings, const struct ps_control_hello *hello,
                       struct ps_scheduler_config *config)
{
	memcpy(config->token, hello->token, sizeof(config->token));
	config->workers = hello->workers;
	config->servers = hello->servers != PS_ANY_RANK ? hello->servers : !!(hello->roles & TIL_PS_SERVER);
	config->servers_assumed = hello->servers == PS_ANY_RANK && hello->roles == TIL_PS_WORKER;
	config->replicas = (uint32_t)til_settings_number(settings, "replicas");
	config->max_workers = (uint32_t)til_settings_number(settings, "max-workers");
	config->max_readers = (uint32_t)til_settings_number(settings, "max-readers");
	config->elastic = til_settings_number(settings, "elastic");
	config->timeout_ns = ps_setting_ns(settings, "timeout");
	config->join_timeout_ns = hello->join_timeout_ns;
	config->heartbeat_timeout_ns = ps_setting_ns(settings, "heartbeat-timeout");
	config->failover_timeout_ns = ps_setting_ns(settings, "failover-timeout");
	config->slow_warning_ns = ps_setting_ns(settings, "slow-warning");
	config->checkpoints = hello->checkpoints;
	if (getrandom(config->data_token, PS_TOKEN_BYTES, 0) != PS_TOKEN_BYTES)
		return til_fail(-errno, "cannot get random numbers: %s", strerror(errno));
	return 0;
}

static int check_replicas(const struct ps_control_hello *hello)
{
	const char *lite_role = getenv("DMLC_ROLE");

	if (hello->replicas < 2)
		return 0;
	if (lite_role && *lite_role)
		return til_fail(-EINVAL,
		                "a ps-lite program (DMLC_ROLE is set) cannot have `replicas` = 2, as the state of "
		                "its handlers has no backup; set `replicas` to 1");
	if (hello->roles & (hello->roles - 1))
		return til_fail(-EINVAL, PS_ONE_ROLE_WITH_REPLICAS);
	if (hello->servers < hello->replicas || (hello->servers == PS_ANY_RANK && hello->roles == TIL_PS_SCHEDULER))
		return til_fail(-EINVAL, "`replicas` = 2 keeps each shard on two servers; set `servers` to 2 or more");
	return 0;
}

static bool has_scheduler_process(const struct til_settings *settings)
{
	return til_settings_number(settings, "scheduler-process") || til_settings_number(settings, "replicas") > 1;
}

static enum ps_hosting choose_hosting(const struct til_settings *settings, const struct ps_plan *plan)
{
	const struct ps_control_hello *hello = &plan->hello;
	bool has_address = til_settings_given(settings, "scheduler");
	bool is_server = hello->roles & TIL_PS_SERVER;

	if (hello->roles & TIL_PS_SCHEDULER)
		return PS_MUST_HOST;
	if (hello->roles == TIL_PS_READER)
		return PS_NEVER_HOSTS;
	if (has_scheduler_process(settings) || (hello->rank && hello->rank != PS_ANY_RANK))
		return PS_NEVER_HOSTS;
	if (is_server)
		return !hello->rank || plan->config.servers == 1 ? PS_MUST_HOST : PS_MAY_HOST;
	if (plan->config.servers || (plan->config.elastic && hello->servers == PS_ANY_RANK))
		return PS_NEVER_HOSTS;
	if (!has_address && (hello->workers == PS_ANY_RANK || hello->workers == 1))
		return PS_ALONE;
	/* A worker that has an address but neither count is joining a job that another process starts. */
	if (hello->workers == PS_ANY_RANK && hello->servers == PS_ANY_RANK)
		return PS_NEVER_HOSTS;
	return !hello->rank && !hello->servers ? PS_MUST_HOST : PS_MAY_HOST;
}

static int read_address(const struct til_settings *settings, struct ps_plan *plan)
{
	const char *address = til_settings_given(settings, "scheduler") ? til_settings_text(settings, "scheduler")
	                                                                : PS_DEFAULT_SCHEDULER;
	const char *colon = strrchr(address, ':');
	int bracket = *address == '[';

	if (!colon || colon == address || !strtol(colon + 1, NULL, 10) || strlen(address) >= sizeof(plan->host))
		return til_fail(-EINVAL,
		                "the scheduler's address \"%.300s\" needs a host and a port above 0, as node0:7470",
		                address);
	snprintf(plan->address, sizeof(plan->address), "%s", address);
	snprintf(plan->host, sizeof(plan->host), "%.*s", (int)(colon - address) - 2 * bracket, address + bracket);
	snprintf(plan->port, sizeof(plan->port), "%ld", strtol(colon + 1, NULL, 10));
	snprintf(plan->listen_host, sizeof(plan->listen_host), "%s", til_settings_text(settings, "scheduler-listen"));
	return 0;
}

static const char *name_expected_host(const struct til_settings *settings, const struct ps_control_hello *hello,
                                      uint32_t servers)
{
	if (has_scheduler_process(settings))
		return "the scheduler process";
	if (servers)
		return "server 0";
	return hello->servers == PS_ANY_RANK ? "server 0 (or, with no servers, worker 0)" : "worker 0";
}

/* The process may share its environment or INI file with a training job, whose settings mean nothing to it. */
static void ignore(struct til_settings *settings, const char *const *names)
{
	for (; *names; names++)
		til_settings_set(settings, *names, NULL);
}

int ps_plan_make(struct til_settings *settings, unsigned roles, struct ps_plan *plan)
{
	int status;

	*plan = (struct ps_plan){0};
	if (roles == TIL_PS_READER)
		ignore(settings, (const char *[]){"workers", "servers", "rank", "elastic", "replicas", "checkpoint-dir",
		                                  "checkpoint-every", "checkpoint-incremental", "runtime-dir", NULL});
	if ((roles != TIL_PS_READER && (status = ps_launcher_apply(settings, roles))) ||
	    (status = make_hello(settings, roles, &plan->hello)) || (status = check_replicas(&plan->hello)) ||
	    (status = make_config(settings, &plan->hello, &plan->config)) || (status = read_address(settings, plan)))
		return status;
	if (plan->config.elastic && !plan->hello.servers)
		return til_fail(-EINVAL,
		                "an elastic job needs servers: without them a worker's shard would die with it");
	if (til_settings_given(settings, "runtime-dir"))
		snprintf(plan->launcher_path, PS_PATH_SIZE, "%s/marks/requests",
		         til_settings_text(settings, "runtime-dir"));
	plan->hosting = choose_hosting(settings, plan);
	if (plan->hosting == PS_MAY_HOST && *plan->listen_host && plan->hello.rank)
		return til_fail(-EINVAL,
		                "with `scheduler-listen` any process could host the scheduler; give each its `rank`");
	plan->expected_host = name_expected_host(settings, &plan->hello, plan->config.servers);
	return 0;
}

int ps_plan_make_serving(struct til_settings *settings, unsigned roles, struct ps_plan *plan)
{
	if (roles & ~(TIL_PS_SERVER | TIL_PS_SCHEDULER))
		return til_fail(-EINVAL, "only servers and the scheduler can serve checkpoints");
	if (!*til_settings_text(settings, "checkpoint-dir"))
		return til_fail(-EINVAL, "serving checkpoints needs a `checkpoint-dir`");
	if (til_settings_number(settings, "replicas") > 1)
		return til_fail(-EINVAL,
		                "servers with --serve cannot have `replicas` = 2 (%s); set it to 1, and run a "
		                "second serving job to stand in for the first",
		                til_settings_place(settings, "replicas"));
	ignore(settings, (const char *[]){"workers", "elastic", "checkpoint-every", NULL});

	int status = ps_plan_make(settings, roles, plan);

	if (status)
		return status;
	plan->hello.serves_checkpoints = true;
	plan->hello.workers = PS_ANY_RANK;
	plan->config.workers = 0;
	plan->config.servers = (uint32_t)til_max(plan->config.servers, 1);
	memcpy(plan->config.served_dir, plan->hello.checkpoints.dir, PS_PATH_SIZE);
	*plan->config.checkpoints.dir = '\0';
	return 0;
}

void ps_plan_listening_address(const struct ps_plan *plan, char ip[PS_ADDRESS_SIZE])
{
	char name[IF_NAMESIZE];

	if (!ps_interface_with(plan->host, name, ip) && !ps_interface_with(plan->listen_host, name, ip))
		*ip = '\0';
}

static bool names_an_interface(const struct til_settings *settings)
{
	return til_settings_given(settings, "interface") &&
	       strcmp(til_settings_place(settings, "interface"), "DMLC_INTERFACE") != 0;
}

/* An interface may have several addresses, and this one is known to work. No endpoint takes a link-local one. */
static int prefer_address(struct til_settings *settings, const char *ip)
{
	return strchr(ip, '%') ? 0 : til_settings_set(settings, "address", ip);
}

static int choose_address(struct til_settings *settings, const char *own_address)
{
	char name[IF_NAMESIZE], ip[PS_ADDRESS_SIZE];
	bool is_there =
	        ps_interface_with(own_address, name, ip) && !strcmp(name, til_settings_text(settings, "interface"));

	return is_there ? prefer_address(settings, ip) : 0;
}

static int choose_interface(struct til_settings *settings, const char *own_address)
{
	const char *node_host = getenv("DMLC_NODE_HOST");
	char name[IF_NAMESIZE], ip[PS_ADDRESS_SIZE];

	if (node_host && *node_host) {
		if (!ps_interface_with(node_host, name, ip))
			return til_fail(-EADDRNOTAVAIL,
			                "no interface of this host has the address of DMLC_NODE_HOST, %s", node_host);
		til_log(TIL_LOG_INFO, "using %s, which has the address of DMLC_NODE_HOST, %s", name, node_host);
	} else if (til_settings_given(settings, "interface")) {
		return choose_address(settings, own_address);
	} else if (ps_interface_with(own_address, name, ip)) {
		til_log(TIL_LOG_INFO,
		        "the job spans hosts: using %s (%s), which carries its control traffic; "
		        "`interface` chooses another",
		        name, own_address);
	} else {
		return til_fail(-ENODEV, "the job spans hosts, and it is not clear which interface reaches the others; "
		                         "set `interface` (TILLITE_INTERFACE)");
	}
	int status = til_settings_set(settings, "interface", name);

	return status ? status : prefer_address(settings, ip);
}

int ps_plan_choose_port(struct til_settings *settings, const struct ps_control_welcome *welcome,
                        const char *own_address)
{
	const char *profile = til_settings_text(settings, "profile");
	bool is_auto = !strcmp(profile, "auto"), is_local = !strcmp(profile, "local");

	if (is_local && !welcome->one_machine)
		return til_fail(-EINVAL, "the job spans machines, which the `local` profile (%s) cannot",
		                til_settings_place(settings, "profile"));
	if (is_local || !strcmp(profile, "custom") || !strcmp(til_settings_text(settings, "transport"), "verbs") ||
	    til_settings_given(settings, "address"))
		return 0;
	if (!*own_address)
		own_address = welcome->scheduler_address;
	if (names_an_interface(settings))
		return choose_address(settings, own_address);
	if (welcome->membership.one_host)
		return is_auto ? til_settings_set(settings, "profile", "local") : 0;
	return choose_interface(settings, own_address);
}

bool ps_plan_has_network_port(const struct til_settings *settings)
{
	const char *profile = til_settings_text(settings, "profile");

	return strcmp(profile, "auto") ? strcmp(profile, "local") != 0 : *til_settings_text(settings, "interface");
}
