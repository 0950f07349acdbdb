/* `tillite setup`: show what a production host lacks and, when told to, change it or change it back. */
#include "commands.h"
#include "doctor/journal.h"
#include "doctor/plan.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
        "usage: tillite setup (--interface NAME | --bind PCI) [OPTION...]\n"
        "       tillite setup --undo [--apply]\n\n"
        "Prepare this host: the NIC's RoCE switch, DSCP and ECN, hugepages, isolated cores, interrupts, the CPU\n"
        "governor and the memory-lock limit. It shows its plan, changes nothing without --apply, and is safe to\n"
        "repeat. It follows the settings interface, cores, lcores, udp-port, dscp and ecn.\n\n"
        "  --apply              make the changes\n"
        "  --undo               plan to put back everything that earlier runs changed\n"
        "  --hugepages SIZE     how much to reserve on each NUMA node in use (default 2G)\n"
        "  --user NAME          who runs the jobs, besides the group tillite (default: who ran sudo)\n"
        "  --keep-roce          leave the NIC's own RoCE engine on; tillite then takes UDP ports from 4792\n"
        "  --bind PCI[,PCI...]  hand these devices to DPDK, for the custom profile; never for mlx5\n"
        "  --driver NAME        the kernel driver that --bind uses (default vfio-pci)\n"
        "  -h, --help           show this\n\n";

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-@"

enum {
	RELOAD_TIMEOUT_SECONDS = 30
};

struct setup {
	struct machine machine;
	struct setup_options options;
	bool apply, undo;
	json_t *journal;
	size_t changes;
};

static const struct topic {
	const char *name;
	planner_fn *plan;
} topics[] = {
        {"RoCE switch", plan_roce},    {"bond name", plan_bond_name},
        {"driver", plan_binding},      {"DSCP and ECN", plan_priorities},
        {"hugepages", plan_hugepages}, {"isolation", plan_isolation},
        {"interrupts", plan_irqs},     {"governor", plan_governor},
        {"memory lock", plan_memlock}, {"boot", plan_boot},
};

enum {
	TOPIC_COUNT = sizeof(topics) / sizeof(topics[0])
};

static int check_name(const char *flag, const char *name)
{
	if (name && (!*name || *name == '-' || name[strspn(name, NAME_LETTERS)]))
		return til_fail(-EINVAL, "%s: \"%s\" is not a plain name", flag, name);
	return 0;
}

/* @return 1 after --help. */
static int parse_options(struct setup *setup, int argc, char **argv)
{
	static const struct option flags[] = {
	        {"apply", no_argument, NULL, 'A'},
	        {"undo", no_argument, NULL, 'U'},
	        {"hugepages", required_argument, NULL, 'H'},
	        {"user", required_argument, NULL, 'u'},
	        {"keep-roce", no_argument, NULL, 'K'},
	        {"bind", required_argument, NULL, 'B'},
	        {"driver", required_argument, NULL, 'D'},
	        {"help", no_argument, NULL, 'h'},
	        {NULL},
	};
	struct setup_options *options = &setup->options;

	for (int found; (found = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
		setup->apply |= found == 'A';
		setup->undo |= found == 'U';
		options->keep_roce |= found == 'K';
		options->user = found == 'u' ? optarg : options->user;
		options->bind = found == 'B' ? optarg : options->bind;
		options->driver = found == 'D' ? optarg : options->driver;
		if (found == 'H' && til_parse_size(optarg, &options->hugepage_bytes))
			return til_fail(-EINVAL, "--hugepages: %s", til_last_error());
		if (found == '?' || found == ':')
			return refuse_flag(found, argv, flags);
		if (found == 'h')
			return 1;
	}
	if (optind < argc)
		return til_settings_unknown_flag(argv[optind], NULL);
	if (options->hugepage_bytes &&
	    (options->hugepage_bytes < 2 << 20 || options->hugepage_bytes > INT64_C(1) << 44))
		return til_fail(-EINVAL, "--hugepages must be 0, or from 2M to 16T; give a unit, as in 4G");
	return check_name("--user", options->user) || check_name("--driver", options->driver) ? -EINVAL : 0;
}

static int find_devices(struct setup *setup)
{
	char addresses[512], *rest = NULL;
	int error = machine_find_interfaces(&setup->machine);

	snprintf(addresses, sizeof(addresses), "%s", setup->options.bind ? setup->options.bind : "");
	for (char *address = strtok_r(addresses, ",", &rest); address && !error; address = strtok_r(NULL, ",", &rest))
		error = machine_add_pci_device(&setup->machine, address);
	return error;
}

/* Reloading the driver recreates the interface with new interrupts, so wait for it to come back. */
static int find_devices_again(struct setup *setup)
{
	int error = find_devices(setup);

	for (int waited = 0; error && waited < RELOAD_TIMEOUT_SECONDS; waited++) {
		sleep(1);
		error = find_devices(setup);
	}
	return error;
}

static void print_indented(const char *text)
{
	for (size_t length; *text; text += length + (text[length] != '\0')) {
		length = strcspn(text, "\n");
		printf("%*s%.*s\n", length ? 16 : 0, "", (int)length, text);
	}
}

static int carry_out(const struct setup *setup, const json_t *actions)
{
	int error = 0;

	for (size_t i = 0; !error && i < json_array_size(actions); i++) {
		print_indented(action_text(&setup->machine, json_array_get(actions, i)));
		fflush(stdout);
		if (setup->apply)
			error = action_perform(&setup->machine, json_array_get(actions, i), NULL);
	}
	return error;
}

/*
 * A change that fails midway is undone: the next run would take, say, a file that update-grub never read for a finished
 * change.
 */
static int roll_back(const struct setup *setup, const json_t *change, int error)
{
	const json_t *back = json_object_get(change, "undo");
	char why[TIL_ERROR_MAX];

	snprintf(why, sizeof(why), "%s", til_last_error());
	for (size_t i = 0;
	     i < json_array_size(back) && !action_perform(&setup->machine, json_array_get(back, i), NULL);)
		i++;
	return til_fail(error, "%s", why);
}

static int make_change(struct setup *setup, const char *topic, json_t *change)
{
	bool first_time = setup->apply && !journal_has(setup->journal, change);
	int error = 0;

	printf("%-13s %s\n", topic, json_string_value(json_object_get(change, "why")));
	if (first_time) {
		json_array_append(setup->journal, change);
		if ((error = journal_save(&setup->machine, setup->journal)))
			return error;
	}
	if ((error = carry_out(setup, json_object_get(change, "do")))) {
		if (first_time) {
			json_array_remove(setup->journal, json_array_size(setup->journal) - 1);
			journal_save(&setup->machine, setup->journal);
		}
		return roll_back(setup, change, error);
	}
	setup->changes++;
	return 0;
}

/*
 * Check that the changes took effect: the kernel may accept a write and do less, when memory is short or a driver will
 * not take the device.
 */
static int confirm(struct setup *setup, const struct topic *topic)
{
	struct plan plan = {&setup->machine, &setup->options, json_array()};
	int error = topic->plan == plan_roce ? find_devices_again(setup) : 0;

	if (!error && topic->plan != plan_irqs)
		error = topic->plan(&plan);
	if (!error && json_array_size(plan.changes))
		error = til_fail(-EIO, "the system did not %s%s",
		                 json_string_value(json_object_get(json_array_get(plan.changes, 0), "why")),
		                 topic->plan == plan_hugepages ? "; ask for less, or run this again just after a reboot"
		                 : topic->plan == plan_binding ? "; vfio-pci needs an IOMMU, and dmesg says more"
		                                               : "; dmesg may say why");
	json_decref(plan.changes);
	return error;
}

static int settle(struct setup *setup, const struct topic *topic)
{
	struct plan plan = {&setup->machine, &setup->options, json_array()};
	int error = topic->plan(&plan);
	size_t count = json_array_size(plan.changes);

	for (size_t i = 0; !error && i < count; i++)
		error = make_change(setup, topic->name, json_array_get(plan.changes, i));
	if (!error && plan.note[0])
		printf("%-13s note: %s\n", topic->name, plan.note);
	else if (!error && !count)
		printf("%-13s nothing to change\n", topic->name);
	json_decref(plan.changes);
	return error || !count || !setup->apply ? error : confirm(setup, topic);
}

static int prepare(struct setup *setup)
{
	int error = find_devices(setup);

	if (!error && !setup->machine.interface_count && !setup->machine.device_count)
		error = til_fail(-EINVAL, "name the NIC with --interface, or with --bind for the custom profile");
	if (!error)
		error = machine_choose_cores(&setup->machine);
	/* Plan every topic first, so that any refusal comes before the first change. */
	for (int i = 0; !error && i < TOPIC_COUNT; i++) {
		struct plan plan = {&setup->machine, &setup->options, json_array()};

		error = topics[i].plan(&plan);
		json_decref(plan.changes);
	}
	for (int i = 0; !error && i < TOPIC_COUNT; i++)
		error = settle(setup, &topics[i]);
	return error;
}

/*
 * Undo the journal's changes, newest first. One that fails stays in the journal for another try; one whose file or
 * device has gone is dropped.
 */
static int undo(struct setup *setup)
{
	size_t failures = 0;

	for (size_t i = json_array_size(setup->journal); i-- > 0;) {
		const json_t *change = json_array_get(setup->journal, i);
		const char *why = json_string_value(json_object_get(change, "why"));

		printf("%-13s %s\n", "undo", why ? why : "");
		int error = carry_out(setup, json_object_get(change, "undo"));

		if (error && error != -ENOENT) {
			fprintf(stderr, "tillite setup: %s\n", til_last_error());
			failures++;
			continue;
		}
		setup->changes++;
		json_array_remove(setup->journal, i);
		if (setup->apply && (error = journal_save(&setup->machine, setup->journal)))
			return error;
	}
	return failures ? til_fail(-EIO, "%zu changes are not undone; they stay in " JOURNAL_PATH, failures) : 0;
}

static int run(struct setup *setup, const struct til_settings *settings)
{
	machine_init(&setup->machine, settings);
	if (setup->apply && !setup->machine.root[0] && geteuid() != 0)
		return til_fail(-EPERM, "only root can change the host; run it with sudo");
	int error = journal_load(&setup->machine, &setup->journal);

	if (!error)
		error = setup->undo ? undo(setup) : prepare(setup);
	if (error)
		return error;
	if (!setup->changes)
		puts(setup->undo ? "There is nothing to undo." : "\nThere is nothing to change.");
	else if (!setup->apply)
		printf("\nNothing was changed. Add --apply to make these changes (%zu).\n", setup->changes);
	else
		printf("\nChanges made: %zu. %s\n", setup->changes,
		       setup->undo ? "Isolated cores, and a bond's RoCE switch, stay so until a reboot."
		                   : "`tillite setup --undo --apply` takes them back.");
	return 0;
}

int command_setup(int argc, char **argv)
{
	static struct setup setup;
	struct til_settings *settings = NULL;
	int result = til_settings_load(&argc, argv, &settings);

	setup.options = (struct setup_options){
	        .hugepage_bytes = INT64_C(2) << 30, .user = getenv("SUDO_USER"), .driver = "vfio-pci"};
	if (!result)
		result = parse_options(&setup, argc, argv);
	if (result > 0) {
		fputs(usage, stdout);
		til_settings_print_help(stdout);
	} else if (!result) {
		result = run(&setup, settings);
	}
	fflush(stdout);
	if (result < 0)
		fprintf(stderr, "tillite setup: %s\n", til_last_error());
	json_decref(setup.journal);
	til_settings_free(settings);
	return result >= 0 ? 0 : result == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
}
