/* Cores: isolated from the scheduler and the timer tick, and at full speed. */
#include "doctor/plan.h"

#include <errno.h>
#include <string.h>

#define GRUB_FILE "/etc/default/grub.d/tillite.cfg"
#define KEPT_LINE "\n# Already isolated, and kept so: "

/*
 * The CPUs that were isolated before `tillite setup` first ran. Once its GRUB file exists, the kernel's list includes
 * the CPUs that it added, so the original list is read from a comment in that file.
 */
static cpu_set_t isolated_by_others(const char *file, const cpu_set_t *isolated)
{
	if (!file)
		return *isolated;
	const char *line = strstr(file, KEPT_LINE);

	return parse_cpus(line ? line + strlen(KEPT_LINE) : "");
}

int plan_isolation(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	cpu_set_t online = machine_cpus(machine, "cpu/online"), isolated = machine_cpus(machine, "cpu/isolated");
	const char *file = read_text(machine_path(machine, GRUB_FILE));
	cpu_set_t lacking = cpus_without(&machine->cores, &isolated);
	cpu_set_t kept = isolated_by_others(file, &isolated), wanted;

	if (!CPU_COUNT(&machine->cores)) {
		plan_note(plan, "this host has no CPU to spare");
		return 0;
	}
	if (!CPU_COUNT(&lacking) && !file)
		return 0;
	CPU_OR(&wanted, &kept, &machine->cores);
	cpu_set_t others = cpus_without(&online, &wanted);

	if (!CPU_COUNT(&others))
		return til_fail(-EINVAL, "isolating CPUs %s would leave none for the system; give fewer in --cores",
		                cpu_list(&wanted));
	const char *list = cpu_list(&wanted);
	const char *arguments = text_of("isolcpus=managed_irq,domain,%s nohz_full=%s rcu_nocbs=%s irqaffinity=%s", list,
	                                list, list, cpu_list(&others));

	if (!find_tool(machine, "update-grub")) {
		plan_note(plan,
		          text_of("there is no update-grub, so add this to the kernel's command line yourself and "
		                  "reboot: %s",
		                  arguments));
		return 0;
	}
	plan_file(plan, GRUB_FILE,
	          text_of("# Written by `tillite setup`.%s\nGRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX %s\"",
	                  CPU_COUNT(&kept) ? text_of(KEPT_LINE "%s", cpu_list(&kept)) : "", arguments),
	          text_of("isolate CPUs %s", list), ACTION("run", "update-grub"), ACTION("run", "update-grub"));
	if (CPU_COUNT(&lacking))
		plan_note(plan, text_of("CPUs %s are isolated only after a reboot", cpu_list(&lacking)));
	return 0;
}

int plan_governor(struct plan *plan)
{
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &plan->machine->cores))
			plan_value(plan, text_of("/sys/devices/system/cpu/cpu%d/cpufreq/scaling_governor", cpu),
			           "performance", text_of("keep CPU %d at full speed", cpu));
	return 0;
}
