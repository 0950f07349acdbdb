#include "port/dpdk/eal_arguments.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <tillite/host.h>

enum {
	MAX_ARGUMENTS = 128
};

/* DPDK keeps pointers into its arguments. */
struct command_line {
	char *words[MAX_ARGUMENTS + 1];
	int count;
	char text[8192];
	size_t used;
	bool overflowed;
};

static struct command_line command;

static TIL_PRINTF(1, 2) void add(const char *format, ...)
{
	size_t room = sizeof(command.text) - command.used;
	va_list arguments;

	va_start(arguments, format);

	int length = vsnprintf(command.text + command.used, room, format, arguments);

	va_end(arguments);
	if ((size_t)length >= room || command.count == MAX_ARGUMENTS) {
		command.overflowed = true;
		return;
	}
	command.words[command.count++] = command.text + command.used;
	command.used += (size_t)length + 1;
}

static void add_words(const char *text)
{
	static const char blanks[] = " \t\r\n";

	for (text += strspn(text, blanks); *text; text += strspn(text, blanks)) {
		int length = (int)strcspn(text, blanks);

		add("%.*s", length, text);
		text += length;
	}
}

static bool has(const char *option)
{
	for (int i = 1; i < command.count; i++)
		if (!strncmp(command.words[i], option, strlen(option)))
			return true;
	return false;
}

/* From 25.11, DPDK refuses most options if they are repeated. */
static void add_unless_given(const char *option, const char *value)
{
	if (!has(option))
		add("%s%s", option, value);
}

/* What follows the option, in its word or as the next; NULL if it is not there. */
static const char *value_of(const char *option)
{
	size_t length = strlen(option);

	for (int i = 1; i < command.count; i++) {
		if (strncmp(command.words[i], option, length) != 0)
			continue;

		const char *rest = command.words[i] + length;

		return *rest ? rest + (*rest == '=') : command.words[i + 1];
	}
	return NULL;
}

/* Devices that are probed as DPDK starts need a page on the node of the CPU that it starts on, or it aborts. */
static bool lacks_near_hugepage(const struct til_settings *settings, const struct eal_needs *needs, int cpu)
{
	if (has("--no-huge") || (needs->mode != EAL_CUSTOM && !has("--vdev")))
		return false;

	int node = til_host_core_node(settings, (unsigned)cpu);

	return node >= 0 && !til_host_free_hugepages(settings, node);
}

static int choose_main_cpu(const struct til_settings *settings, const struct eal_needs *needs)
{
	cpu_set_t allowed;
	int first = -1;

	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		return 0;
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &allowed))
			continue;
		if (!lacks_near_hugepage(settings, needs, cpu))
			return cpu;
		first = first < 0 ? cpu : first;
	}
	return first;
}

static int lowest_in(const char *list)
{
	uint16_t cpus[TIL_MAX_CPUS];
	int count = til_parse_cpus(list, cpus), lowest = -1;

	while (count-- > 0)
		lowest = lowest < 0 || cpus[count] < lowest ? cpus[count] : lowest;
	return lowest;
}

/* The CPU that the command line starts DPDK on. @return -1 for a mapping of several lcores, which is not followed. */
static int main_cpu(void)
{
	const char *map = value_of("--lcores"), *list = value_of("-l"), *mask = value_of("-c");

	if (map)
		return strpbrk(map, ",(") ? -1 : (int)strtol(strchr(map, '@') ? strchr(map, '@') + 1 : map, NULL, 10);
	if ((map = value_of("--main-lcore")))
		return (int)strtol(map, NULL, 10);
	if (list)
		return lowest_in(list);
	return mask && strlen(mask) <= 16 ? ffsll((long long)strtoull(mask, NULL, 16)) - 1 : -1;
}

static void add_memory(const struct eal_needs *needs, uint64_t mebibytes)
{
	char nodes[2 * RTE_MAX_NUMA_NODES + 1] = "";

	if (has("-m") || has("--socket-mem") || has("--numa-mem"))
		return;
	if (has("--no-huge") || needs->numa_node < 0 || needs->numa_node >= RTE_MAX_NUMA_NODES) {
		add("-m%" PRIu64, mebibytes);
		return;
	}
	for (int node = 0; node < needs->numa_node; node++)
		memcpy(nodes + 2 * node, "0,", 2);
	add("--socket-mem=%s%" PRIu64, nodes, mebibytes);
}

/* The user's words come first, and a default is added only where they leave it open. */
static void build_command_line(const struct til_settings *settings, const struct eal_needs *needs, uint64_t heap)
{
	command = (struct command_line){0};
	add("tillite");
	add_words(til_settings_text(settings, "eal-args"));
	if (needs->mode == EAL_VIRTUAL) {
		add_unless_given("--no-huge", "");
		add_unless_given("--no-pci", "");
	}
	if (needs->mode == EAL_NIC) {
		add_unless_given("--iova-mode", "=va");
		add_words("-a 0000:00:00.0"); /* An allow list that names no NIC, so that none is probed. */
	}
	if (!has("--file-prefix") && !has("--proc-type")) {
		add("--file-prefix=tillite");
		if (!has("--in-memory") && !has("--no-shconf"))
			add(has("--no-huge") || has("--legacy-mem") ? "--no-shconf" : "--in-memory");
	}
	if (!has("-l") && !has("-c") && !has("--lcores"))
		add("--lcores=0@%d", choose_main_cpu(settings, needs));
	if (!has("--telemetry") && !til_settings_number(settings, "telemetry"))
		add_unless_given("--no-telemetry", "");
	add_memory(needs, (heap + MIB - 1) / MIB);
}

/* DPDK would print its help and end the process, with a status of success. */
static int check_no_help(void)
{
	for (int i = 1; i < command.count; i++) {
		const char *word = command.words[i];

		if (!strncmp(word, "-h", 2) || !strncmp(word, "--he", 4) || !strcmp(word, "--log-level=help") ||
		    (!strcmp(word, "help") && !strcmp(command.words[i - 1], "--log-level")))
			return til_fail(
			        -EINVAL,
			        "\"%s\" in the setting `eal-args` would make DPDK end the process; remove it, and "
			        "see DPDK's guide \"EAL parameters\" for the options",
			        word);
	}
	return 0;
}

int eal_arguments_build(const struct til_settings *settings, const struct eal_needs *needs, uint64_t heap)
{
	build_command_line(settings, needs, heap);
	if (command.overflowed)
		return til_fail(-E2BIG, "the setting `eal-args` is too long: DPDK gets at most %d words and %zu bytes",
		                MAX_ARGUMENTS, sizeof(command.text));
	return check_no_help();
}

int eal_arguments_check_cpu(const struct til_settings *settings, const struct eal_needs *needs)
{
	int cpu = main_cpu();

	if (cpu < 0 || !lacks_near_hugepage(settings, needs, cpu))
		return 0;
	return til_fail(-ENOMEM,
	                "no hugepages on NUMA node %d, where DPDK starts on CPU %d and needs one; reserve them with "
	                "`tillite setup --apply`, or name a CPU of another node in `eal-args`, as \"-l CPU\"",
	                til_host_core_node(settings, (unsigned)cpu), cpu);
}

bool eal_arguments_have(const char *option)
{
	return has(option);
}

char **eal_arguments(int *count)
{
	*count = command.count;
	return command.words;
}
