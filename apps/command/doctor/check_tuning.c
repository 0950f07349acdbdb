/* Memory, cores and interrupts, for the profiles that drive a real card. */
#include "doctor/checks.h"
#include "doctor/plan.h"

#include <inttypes.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/resource.h>

enum {
	LEAST_HUGEPAGE_BYTES = 64 << 20
};

static void check_hugepages(const struct host_check *host)
{
	const struct machine *machine = host->machine;
	uint64_t near = til_host_free_hugepages(machine->settings, machine->nic_node);
	uint64_t anywhere = til_host_free_hugepages(machine->settings, -1);
	uint64_t asked = (uint64_t)til_settings_number(machine->settings, "memory");
	uint64_t needed = asked ? asked : LEAST_HUGEPAGE_BYTES;
	const char *where = machine->nic_node < 0 ? "" : text_of(" on NUMA node %d, the NIC's", machine->nic_node);

	if (strstr(til_settings_text(machine->settings, "eal-args"), "--no-huge"))
		report(host->findings, "hugepages", VERDICT_WARNING,
		       "`eal-args` has --no-huge, and the NIC is slower on small pages", "remove it from `eal-args`");
	else if (near >= needed)
		report(host->findings, "hugepages", VERDICT_OK, text_of("%" PRIu64 " MiB free%s", near >> 20, where),
		       NULL);
	else if (!near)
		report(host->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("no hugepages are free%s", where), host->setup);
	else
		report(host->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("only %" PRIu64 " MiB of hugepages are free%s; a process needs %" PRIu64, near >> 20,
		               where, needed >> 20),
		       text_of("%s --hugepages SIZE", host->setup));
}

static void check_memlock(const struct host_check *host)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY || is_capable(CAP_IPC_LOCK))
		report(host->findings, "memory lock", VERDICT_OK, "unlimited", NULL);
	else
		report(host->findings, "memory lock",
		       limit.rlim_cur < LEAST_HUGEPAGE_BYTES ? VERDICT_FAILED : VERDICT_WARNING,
		       text_of("the limit is %llu KiB, and the NIC locks every buffer and registered tensor",
		               (unsigned long long)limit.rlim_cur >> 10),
		       text_of("%s, then log in again", host->setup));
}

static void check_numa(const struct host_check *host, const cpu_set_t *cores)
{
	int node = host->machine->nic_node;
	cpu_set_t near = machine_cpus(host->machine, text_of("node/node%d/cpulist", node));
	cpu_set_t far = cpus_without(cores, &near);

	if (!CPU_COUNT(&near))
		report(host->findings, "numa", VERDICT_SKIPPED, "the NIC belongs to no NUMA node", NULL);
	else if (!CPU_COUNT(&far))
		report(host->findings, "numa", VERDICT_OK, text_of("the cores and the NIC are on NUMA node %d", node),
		       NULL);
	else
		report(host->findings, "numa", VERDICT_WARNING,
		       text_of("CPUs %s are on the wrong NUMA node: the NIC is on node %d", cpu_list(&far), node),
		       til_settings_given(host->machine->settings, "cores")
		               ? text_of("choose among CPUs %s in %s", cpu_list(&near),
		                         til_settings_place(host->machine->settings, "cores"))
		               : text_of("%s, then reboot", host->setup));
}

/* Check the cores that a server would take now, which may differ from those that `tillite setup` would choose. */
static void check_cores(const struct host_check *host)
{
	const struct til_settings *settings = host->machine->settings;
	cpu_set_t isolated = machine_cpus(host->machine, "cpu/isolated"), cores;
	uint16_t order[TIL_MAX_CPUS];
	int count = til_host_cores(settings, host->machine->nic_node, order);
	int lcores = (int)til_settings_number(settings, "lcores");

	CPU_ZERO(&cores);
	for (int i = 0; i < count && (i < lcores || til_settings_given(settings, "cores")); i++)
		CPU_SET(order[i], &cores);
	cpu_set_t shared = cpus_without(&cores, &isolated);

	if (count < lcores)
		report(host->findings, "isolation", VERDICT_WARNING,
		       text_of("there are %d isolated or listed cores for %d lcores", count, lcores),
		       text_of("%s, then reboot", host->setup));
	else if (CPU_COUNT(&shared))
		report(host->findings, "isolation", VERDICT_WARNING,
		       text_of("CPUs %s are not isolated", cpu_list(&shared)), text_of("%s, then reboot", host->setup));
	else
		report(host->findings, "isolation", VERDICT_OK,
		       text_of("lcores run on isolated CPUs %s", cpu_list(&cores)), NULL);
	if (count > 0)
		check_numa(host, &cores);
}

/* A check that passes if @planner finds nothing for `tillite setup` to change. */
static void check_plan(const struct host_check *host, const char *check, planner_fn *planner, const char *ok_text)
{
	struct plan plan = {host->machine, &(struct setup_options){0}, json_array()};

	planner(&plan);
	size_t count = json_array_size(plan.changes);

	if (count)
		report(host->findings, check, VERDICT_WARNING,
		       text_of("still to do: %s%s",
		               json_string_value(json_object_get(json_array_get(plan.changes, 0), "why")),
		               count > 1 ? text_of(", and %zu more", count - 1) : ""),
		       host->setup);
	else
		report(host->findings, check, plan.note[0] ? VERDICT_SKIPPED : VERDICT_OK,
		       plan.note[0] ? plan.note : ok_text, NULL);
	json_decref(plan.changes);
}

void check_tuning(const struct host_check *host)
{
	if (machine_choose_cores(host->machine)) {
		report(host->findings, "cores", VERDICT_FAILED, til_last_error(), "list only CPUs that `lscpu` shows");
		return;
	}
	check_hugepages(host);
	check_memlock(host);
	check_cores(host);
	check_plan(host, "interrupts", plan_irqs, "none of the NIC's may land on the lcores' CPUs");
	check_plan(host, "governor", plan_governor, "the lcores' CPUs do not slow down");
	if (host->mlx5)
		check_plan(host, "dscp and ecn", plan_priorities,
		           "data and congestion notifications have their priorities");
}
