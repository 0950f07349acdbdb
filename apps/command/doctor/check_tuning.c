/* Memory, cores and interrupts, for the profiles that drive a real card. */
#include "doctor/checks.h"
#include "doctor/plan.h"

#include <inttypes.h>
#include <linux/capability.h>
#include <sys/resource.h>

enum {
	LEAST_HUGEPAGE_BYTES = 64 << 20
};

static void check_hugepages(const struct visit *visit)
{
	const struct machine *machine = visit->machine;
	uint64_t near = til_host_free_hugepages(machine->settings, machine->nic_node);
	uint64_t anywhere = til_host_free_hugepages(machine->settings, -1);
	uint64_t asked = (uint64_t)til_settings_number(machine->settings, "memory");
	uint64_t needed = asked ? asked : LEAST_HUGEPAGE_BYTES;
	const char *where = machine->nic_node < 0 ? "" : text_of(" on NUMA node %d, the NIC's", machine->nic_node);

	if (near >= needed)
		report(visit->findings, "hugepages", VERDICT_OK, text_of("%" PRIu64 " MiB free%s", near >> 20, where),
		       NULL);
	else if (!near)
		report(visit->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("no hugepages are free%s", where), visit->setup);
	else
		report(visit->findings, "hugepages", anywhere >= needed ? VERDICT_WARNING : VERDICT_FAILED,
		       text_of("only %" PRIu64 " MiB of hugepages are free%s; a process needs %" PRIu64, near >> 20,
		               where, needed >> 20),
		       text_of("%s --hugepages SIZE", visit->setup));
}

static void check_memlock(const struct visit *visit)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY || is_capable(CAP_IPC_LOCK))
		report(visit->findings, "memory lock", VERDICT_OK, "unlimited", NULL);
	else
		report(visit->findings, "memory lock",
		       limit.rlim_cur < LEAST_HUGEPAGE_BYTES ? VERDICT_FAILED : VERDICT_WARNING,
		       text_of("the limit is %llu KiB, and the NIC locks every buffer and registered tensor",
		               (unsigned long long)limit.rlim_cur >> 10),
		       text_of("%s, then log in again", visit->setup));
}

static void check_numa(const struct visit *visit, const cpu_set_t *cores)
{
	int node = visit->machine->nic_node;
	cpu_set_t near = machine_cpus(visit->machine, text_of("node/node%d/cpulist", node));
	cpu_set_t far = cpus_without(cores, &near);

	if (!CPU_COUNT(&near))
		report(visit->findings, "numa", VERDICT_SKIPPED, "the NIC belongs to no NUMA node", NULL);
	else if (!CPU_COUNT(&far))
		report(visit->findings, "numa", VERDICT_OK, text_of("the cores and the NIC are on NUMA node %d", node),
		       NULL);
	else
		report(visit->findings, "numa", VERDICT_WARNING,
		       text_of("CPUs %s are on the wrong NUMA node: the NIC is on node %d", cpu_list(&far), node),
		       til_settings_given(visit->machine->settings, "cores")
		               ? text_of("choose among CPUs %s in %s", cpu_list(&near),
		                         til_settings_place(visit->machine->settings, "cores"))
		               : text_of("%s, then reboot", visit->setup));
}

/* The cores that a server would take now, which may not be those that set-up would choose. */
static void check_cores(const struct visit *visit)
{
	const struct til_settings *settings = visit->machine->settings;
	cpu_set_t isolated = machine_cpus(visit->machine, "cpu/isolated"), cores;
	uint16_t order[TIL_MAX_CPUS];
	int count = til_host_cores(settings, visit->machine->nic_node, order);
	int lcores = (int)til_settings_number(settings, "lcores");

	CPU_ZERO(&cores);
	for (int i = 0; i < count && (i < lcores || til_settings_given(settings, "cores")); i++)
		CPU_SET(order[i], &cores);
	cpu_set_t shared = cpus_without(&cores, &isolated);

	if (count < lcores)
		report(visit->findings, "isolation", VERDICT_WARNING,
		       text_of("there are %d isolated or listed cores for %d lcores", count, lcores),
		       text_of("%s, then reboot", visit->setup));
	else if (CPU_COUNT(&shared))
		report(visit->findings, "isolation", VERDICT_WARNING,
		       text_of("CPUs %s are not isolated", cpu_list(&shared)),
		       text_of("%s, then reboot", visit->setup));
	else
		report(visit->findings, "isolation", VERDICT_OK,
		       text_of("lcores run on isolated CPUs %s", cpu_list(&cores)), NULL);
	if (count > 0)
		check_numa(visit, &cores);
}

/* A topic is in order when set-up would leave it alone. */
static void check_plan(const struct visit *visit, const char *check, planner_fn *planner, const char *when_well)
{
	struct plan plan = {visit->machine, &(struct wishes){0}, json_array()};

	planner(&plan);
	size_t count = json_array_size(plan.changes);

	if (count)
		report(visit->findings, check, VERDICT_WARNING,
		       text_of("still to do: %s%s",
		               json_string_value(json_object_get(json_array_get(plan.changes, 0), "why")),
		               count > 1 ? text_of(", and %zu more", count - 1) : ""),
		       visit->setup);
	else
		report(visit->findings, check, plan.note[0] ? VERDICT_SKIPPED : VERDICT_OK,
		       plan.note[0] ? plan.note : when_well, NULL);
	json_decref(plan.changes);
}

void check_tuning(const struct visit *visit)
{
	if (machine_choose_cores(visit->machine)) {
		report(visit->findings, "cores", VERDICT_FAILED, til_last_error(), "list only CPUs that `lscpu` shows");
		return;
	}
	check_hugepages(visit);
	check_memlock(visit);
	check_cores(visit);
	check_plan(visit, "interrupts", plan_irqs, "none of the NIC's may land on the lcores' CPUs");
	check_plan(visit, "governor", plan_governor, "the lcores' CPUs do not slow down");
	if (visit->mlx5)
		check_plan(visit, "dscp and ecn", plan_priorities,
		           "data and congestion notifications have their priorities");
}
