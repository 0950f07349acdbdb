#include "cluster/launch/launcher.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/*
 * The scheduler's port is derived from the launcher's variables, in a range below the kernel's ephemeral ports.
 * FIRST_DERIVED_PORT is no multiple of DERIVED_PORTS, so the result never equals the MASTER_PORT that it came from.
 */
enum {
	FIRST_DERIVED_PORT = 20000,
	DERIVED_PORTS = 9000,
	HOST_SIZE = 256
};

/* In order of precedence. One launcher can start another, whose tasks then have the variables of both. */
static const struct launcher {
	const char *name;
	const char *rank;
	const char *size;
	const char *size_on_host;
	const char *job;
} launchers[] = {
        {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
        {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
        {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_KVSNAME"},
        {"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_ID"},
        {"Slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_ID"},
};

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value ? value : "";
}

static int set_from(struct til_settings *settings, const char *setting, const char *value, const char *source)
{
	if (til_settings_given(settings, setting) || !*value || !til_settings_set(settings, setting, value))
		return 0;
	return til_fail(-EINVAL, "%s cannot be used: %s", source, til_last_error());
}

static int adopt(struct til_settings *settings, const char *setting, const char *name)
{
	return set_from(settings, setting, variable(name), name);
}

static int set_scheduler(struct til_settings *settings, const char *host, const char *port, const char *source)
{
	char address[HOST_SIZE + 32];

	snprintf(address, sizeof(address), strchr(host, ':') && *host != '[' ? "[%s]:%s" : "%s:%s", host, port);
	return set_from(settings, "scheduler", address, source);
}

static int apply_dmlc(struct til_settings *settings)
{
	static const char *const needed[][2] = {{"workers", "DMLC_NUM_WORKER"},
	                                        {"servers", "DMLC_NUM_SERVER"},
	                                        {"scheduler", "DMLC_PS_ROOT_URI"},
	                                        {"scheduler", "DMLC_PS_ROOT_PORT"}};
	int status;

	for (size_t i = 0; i < sizeof(needed) / sizeof(needed[0]); i++)
		if (!*variable(needed[i][1]) && !til_settings_given(settings, needed[i][0]))
			return til_fail(-EINVAL, "DMLC_ROLE is set and %s is not; a ps-lite job needs it",
			                needed[i][1]);
	if ((status = adopt(settings, "workers", "DMLC_NUM_WORKER")) ||
	    (status = adopt(settings, "servers", "DMLC_NUM_SERVER")) ||
	    (status = set_from(settings, "scheduler-process", "on", "DMLC_ROLE")))
		return status;
	if (strtol(variable("DMLC_USE_KUBERNETES"), NULL, 10) &&
	    (status = set_from(settings, "scheduler-listen", "0.0.0.0", "DMLC_USE_KUBERNETES")))
		return status;
	return set_scheduler(settings, variable("DMLC_PS_ROOT_URI"), variable("DMLC_PS_ROOT_PORT"),
	                     "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT");
}

/* `srun --mpi=pmi2` sets MPICH's rank and size too, to its own. Only MPICH's mpiexec gives the size on the host. */
static bool is_set_by_srun(const struct launcher *launcher)
{
	return !strcmp(launcher->name, "MPICH") && !*variable(launcher->size_on_host) &&
	       !strcmp(variable(launcher->rank), variable("SLURM_PROCID")) &&
	       !strcmp(variable(launcher->size), variable("SLURM_STEP_NUM_TASKS"));
}

static const struct launcher *find_launcher(void)
{
	/* A batch script has a task's variables without being one of the tasks. */
	bool batch_script = !strcmp(variable("ENVIRONMENT"), "BATCH") && !*variable("SLURM_STEP_ID");

	for (size_t i = 0; i < sizeof(launchers) / sizeof(launchers[0]); i++)
		if (*variable(launchers[i].rank) && *variable(launchers[i].size) && !is_set_by_srun(&launchers[i]))
			return batch_script && !strcmp(launchers[i].name, "Slurm") ? NULL : &launchers[i];
	return NULL;
}

/* Extracts the first host of a Slurm node list, such as "n[01-03,07],gpu7" or "rack[1-2]-n[0-3]". */
static void first_slurm_host(const char *list, char host[HOST_SIZE])
{
	size_t used = 0;

	while (*list && *list != ',' && used < HOST_SIZE - 1) {
		if (*list != '[') {
			host[used++] = *list++;
			continue;
		}
		for (list++; *list >= '0' && *list <= '9' && used < HOST_SIZE - 1; list++)
			host[used++] = *list;
		list += strcspn(list, "]");
		list += *list == ']';
	}
	host[used] = '\0';
}

static bool is_numeric(const char *host)
{
	struct in6_addr address;

	return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

static void choose_host(const struct launcher *launcher, char host[HOST_SIZE])
{
	const char *master = variable("MASTER_ADDR"), *size = variable(launcher->size);
	bool one_host = !strcmp(size, variable(launcher->size_on_host));

	if (is_numeric(master) || (*master && !one_host))
		snprintf(host, HOST_SIZE, "%s", master);
	else if (one_host)
		snprintf(host, HOST_SIZE, "127.0.0.1");
	else if (*variable("SLURM_STEP_NODELIST") && !strcmp(launcher->name, "Slurm"))
		first_slurm_host(variable("SLURM_STEP_NODELIST"), host);
	else
		first_slurm_host(variable("SLURM_JOB_NODELIST"), host);
	/* The launcher says nothing about hosts, so assume that the job is on this one. */
	if (!*host && !*variable(launcher->size_on_host))
		snprintf(host, HOST_SIZE, "127.0.0.1");
}

/* Gives the same port in every process of the job, and probably a different one in another job. */
static unsigned choose_port(const struct launcher *launcher)
{
	const char *parts[] = {variable("SLURM_JOB_ID"), variable(launcher->job)};
	unsigned long hash = strtoul(variable("MASTER_PORT"), NULL, 10);

	if (hash)
		return FIRST_DERIVED_PORT + hash % DERIVED_PORTS;
	for (size_t i = 0; i < 2; i++)
		for (const char *next = parts[i]; *next; next++)
			hash = hash * 31 + (unsigned char)*next;
	return FIRST_DERIVED_PORT + hash % DERIVED_PORTS;
}

static int apply_launcher(struct til_settings *settings, const struct launcher *launcher, unsigned roles)
{
	const char *count = roles & TIL_PS_WORKER ? "workers" : "servers";
	char host[HOST_SIZE], port[8];
	int status;

	/* The count differs from the launcher's, so the launcher's tasks are not this job's nodes. */
	if (til_settings_given(settings, count) &&
	    til_settings_number(settings, count) != strtol(variable(launcher->size), NULL, 10))
		return 0;
	if ((status = adopt(settings, count, launcher->size)) || (status = adopt(settings, "rank", launcher->rank)))
		return status;
	if (til_settings_given(settings, "scheduler") || til_settings_number(settings, "servers"))
		return 0;
	if ((status = set_from(settings, "servers", "0", launcher->name)) || !strcmp(variable(launcher->size), "1"))
		return status;
	choose_host(launcher, host);
	if (!*host)
		return til_fail(-EINVAL,
		                "%s started this job on several hosts and does not say where rank 0 is; set "
		                "TILLITE_SCHEDULER=HOST:PORT to an address of that host, in every process",
		                launcher->name);
	snprintf(port, sizeof(port), "%u", choose_port(launcher));
	return set_scheduler(settings, host, port, launcher->name);
}

int ps_launcher_apply(struct til_settings *settings, unsigned roles)
{
	const struct launcher *launcher = find_launcher();

	if (*variable("DMLC_ROLE"))
		return apply_dmlc(settings);
	/* Given both `rank` and `workers`, as by `tillite run` in an allocation, the launcher is ignored. */
	if (!launcher || roles == TIL_PS_SCHEDULER || til_settings_number(settings, "scheduler-process") ||
	    (til_settings_given(settings, "rank") && til_settings_given(settings, "workers")))
		return 0;
	return apply_launcher(settings, launcher, roles);
}
