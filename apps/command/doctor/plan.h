/* What a host lacks, a topic at a time. `tillite setup` makes the changes, and `tillite doctor` reports them. */
#ifndef TILLITE_COMMAND_PLAN_H
#define TILLITE_COMMAND_PLAN_H

#include "doctor/actions.h"

struct setup_options {
	int64_t hugepage_bytes; /* On each node in use. */
	const char *user;       /* Who may lock memory, besides the group tillite; NULL for nobody. */
	const char *bind;       /* PCI addresses to hand to DPDK, or NULL. */
	const char *driver;
	bool keep_roce;
};

struct plan {
	const struct machine *machine;
	const struct setup_options *options;
	/* Each an object: "key", which names what it changes; "why"; and the actions to "do" and "undo" it. */
	json_t *changes;
	char note[TIL_ERROR_MAX]; /* What is left for a person to do or know. */
};

/* Add a change to the plan, which takes ownership of both arrays of actions. */
void plan_change(struct plan *plan, const char *key, const char *why, json_t *forward, json_t *back);
/* Plan to write @p value to a kernel file, if that exists and holds something else. */
void plan_value(struct plan *plan, const char *path, const char *value, const char *why);
/*
 * Plan to create a file, unless it already holds @p text. The action @p then, such as running update-grub, follows the
 * change, and @p then_back follows its undoing. Either may be NULL.
 */
void plan_file(struct plan *plan, const char *path, const char *text, const char *why, json_t *then, json_t *then_back);
/* Plan to install the systemd unit @p name, whose [Unit] and [Service] sections are @p text, and to enable it. */
void plan_unit(struct plan *plan, const char *name, const char *text, const char *why);
void plan_unit_removal(struct plan *plan, const char *name, const char *why);
bool has_unit(const struct machine *machine, const char *name);
void plan_note(struct plan *plan, const char *note);

#define ACTIONS(...) actions_of((json_t *[]){__VA_ARGS__, NULL})
json_t *actions_of(json_t *const *actions);

typedef int planner_fn(struct plan *plan);

planner_fn plan_roce, plan_bond_name;
planner_fn plan_binding, plan_priorities, plan_irqs;
planner_fn plan_isolation, plan_governor;
planner_fn plan_hugepages, plan_memlock, plan_boot;

/* Whether @p device is in a hardware bond whose RDMA device has lost the kernel's name for it. */
bool has_renamed_bond(const struct machine *machine, const struct til_device *device);

#endif
