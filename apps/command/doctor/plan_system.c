/* Memory, limits, and doing it all again at each boot. */
#include "doctor/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define BOOT_UNIT "tillite-setup.service"

enum {
	MOST_NODES = 64,
	SPARE_BYTES = 64 << 20,
	SMALL_PAGE_BYTES = 2 << 20,
	LARGE_PAGE_BYTES = 1 << 30
};

/* Never lowers the number of hugepages, as others may be using them. @return Whether @p folder has hugepages at all. */
static bool plan_pages_in(struct plan *plan, const char *folder, int64_t bytes, const char *where)
{
	const char *path = text_of("%s/hugepages/hugepages-2048kB/nr_hugepages", folder);
	long long small = read_number(machine_path(plan->machine, path));
	long long large = read_number(
	        machine_path(plan->machine, text_of("%s/hugepages/hugepages-1048576kB/nr_hugepages", folder)));
	long long needed = bytes - (large > 0 ? large * LARGE_PAGE_BYTES : 0);
	long long pages = (needed + SMALL_PAGE_BYTES - 1) / SMALL_PAGE_BYTES;

	if (small >= 0 && pages > small)
		plan_value(plan, path, text_of("%lld", pages),
		           text_of("reserve %lld MiB of hugepages%s", 2 * pages, where));
	return small >= 0;
}

int plan_hugepages(struct plan *plan)
{
	const struct machine *machine = plan->machine;
	int64_t wanted = plan->options->hugepage_bytes;
	bool planned = false;

	for (int node = 0; node < MOST_NODES; node++) {
		cpu_set_t cpus = machine_cpus(machine, text_of("node/node%d/cpulist", node));
		bool used = cpus_overlap(&cpus, &machine->cores);

		for (unsigned i = 0; i < machine->device_count; i++)
			used |= machine->devices[i].numa_node == node;
		/* DPDK aborts if the node that it happens to start on has none. */
		int64_t bytes = used || wanted < SPARE_BYTES ? wanted : SPARE_BYTES;

		if (used || CPU_COUNT(&cpus))
			planned |= plan_pages_in(plan, text_of("/sys/devices/system/node/node%d", node), bytes,
			                         text_of(" on NUMA node %d", node));
	}
	if (!planned && !plan_pages_in(plan, "/sys/kernel/mm", wanted, ""))
		plan_note(plan, "this kernel offers no 2 MiB hugepages; reserve another size on its command line");
	return 0;
}

int plan_memlock(struct plan *plan)
{
	const char *user = plan->options->user;

	plan_file(plan, "/etc/security/limits.d/tillite.conf",
	          text_of("# Written by `tillite setup`.\n@tillite - memlock unlimited%s",
	                  user ? text_of("\n%s - memlock unlimited", user) : ""),
	          text_of("let %s%sthe group tillite lock memory, from the next login", user ? user : "",
	                  user ? " and " : ""),
	          NULL, NULL);
	return 0;
}

/* Quote one word for ExecStart, in which systemd would otherwise expand $ and %. */
static const char *unit_word(const char *word)
{
	char quoted[2 * CPU_LIST_MAX] = "";
	size_t used = 0;

	if (shell_word(word) == word)
		return word;
	for (; *word && used + 5 < sizeof(quoted); word++) {
		if (strchr("$%", *word))
			quoted[used++] = *word;
		used += (size_t)snprintf(quoted + used, sizeof(quoted) - used,
		                         *word < ' ' || strchr("\"\\", *word) ? "\\x%02x" : "%c", (unsigned char)*word);
	}
	return text_of("\"%s\"", quoted);
}

static const char *with_flag(const char *command, const char *flag, const char *value)
{
	return value && *value ? text_of("%s --%s %s", command, flag, unit_word(value)) : command;
}

static const char *boot_command(const struct plan *plan, const char *program)
{
	static const char *const repeated[] = {"interface", "udp-port", "dscp", "ecn"};
	const struct til_settings *settings = plan->machine->settings;
	const struct setup_options *options = plan->options;
	const char *command =
	        text_of("%s setup --apply --hugepages %" PRId64 "M%s", unit_word(program),
	                (options->hugepage_bytes + (1 << 20) - 1) >> 20, options->keep_roce ? " --keep-roce" : "");

	for (size_t i = 0; i < sizeof(repeated) / sizeof(repeated[0]); i++)
		if (til_settings_given(settings, repeated[i]))
			command = text_of("%s --%s=%s", command, repeated[i],
			                  unit_word(til_settings_text(settings, repeated[i])));
	command = with_flag(command, "cores", cpu_list(&plan->machine->cores));
	command = with_flag(command, "user", options->user);
	command = with_flag(command, "bind", options->bind);
	return with_flag(command, "driver", options->bind ? options->driver : NULL);
}

int plan_boot(struct plan *plan)
{
	char program[PATH_MAX];
	struct stat file;

	if (!find_tool(plan->machine, "systemctl")) {
		plan_note(plan, "there is no systemd, so run this command again after each boot");
		return 0;
	}
	if (!realpath("/proc/self/exe", program))
		return til_fail(-errno, "cannot find this program in /proc/self/exe: %s", strerror(errno));
	if (!plan->machine->root[0] && stat(program, &file) == 0 && file.st_uid != 0) {
		plan_note(plan,
		          text_of("root must not run a user's %s at boot; install tillite and run this again, so that "
		                  "the changes last",
		                  program));
		return 0;
	}
	plan_unit(plan, BOOT_UNIT,
	          text_of("[Unit]\nDescription=Prepare this host for tillite\n"
	                  "Wants=network-online.target\nAfter=network-online.target\nBefore=tillite-server.service\n\n"
	                  "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=%s",
	                  boot_command(plan, program)),
	          "keep these changes for the next boot");
	return 0;
}
