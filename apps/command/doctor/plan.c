#include "doctor/plan.h"

#include <string.h>

#define UNIT_PATH "/etc/systemd/system/%s"
#define UNIT_LINK "/etc/systemd/system/multi-user.target.wants/%s"

json_t *actions_of(json_t *const *actions)
{
	json_t *list = json_array();

	for (; *actions; actions++)
		json_array_append_new(list, *actions);
	return list;
}

void plan_change(struct plan *plan, const char *key, const char *why, json_t *forward, json_t *back)
{
	json_array_append_new(plan->changes, json_pack("{sosososo}", "key", json_string_nocheck(key), "why",
	                                               json_string_nocheck(why), "do", forward, "undo", back));
}

void plan_value(struct plan *plan, const char *path, const char *value, const char *why)
{
	const char *now = read_text(machine_path(plan->machine, path));

	if (now && strcmp(now, value) != 0)
		plan_change(plan, path, why, ACTIONS(ACTION("write", path, value)),
		            ACTIONS(ACTION("write", path, now)));
}

void plan_file(struct plan *plan, const char *path, const char *text, const char *why, json_t *then, json_t *then_back)
{
	const char *now = read_text(machine_path(plan->machine, path));

	if (now && !strcmp(now, text)) {
		json_decref(then);
		json_decref(then_back);
		return;
	}
	plan_change(plan, path, why, ACTIONS(ACTION("create", path, text), then),
	            ACTIONS(now ? ACTION("create", path, now) : ACTION("remove", path), then_back));
}

void plan_unit(struct plan *plan, const char *name, const char *text, const char *why)
{
	plan_file(plan, text_of(UNIT_PATH, name),
	          text_of("# Written by `tillite setup`.\n%s\n\n[Install]\nWantedBy=multi-user.target", text), why,
	          NULL, NULL);

	const char *link = text_of(UNIT_LINK, name);

	if (!read_text(machine_path(plan->machine, link)))
		plan_change(plan, link, text_of("run %s at each boot", name),
		            ACTIONS(ACTION("run", "systemctl", "enable", name)), ACTIONS(ACTION("remove", link)));
}

void plan_unit_removal(struct plan *plan, const char *name, const char *why)
{
	const char *path = text_of(UNIT_PATH, name), *text = read_text(machine_path(plan->machine, path));

	if (text)
		plan_change(plan, path, why,
		            ACTIONS(ACTION("remove", text_of(UNIT_LINK, name)), ACTION("remove", path)),
		            ACTIONS(ACTION("create", path, text), ACTION("run", "systemctl", "enable", name)));
}

bool has_unit(const struct machine *machine, const char *name)
{
	return read_text(machine_path(machine, text_of(UNIT_PATH, name)));
}

void plan_note(struct plan *plan, const char *note)
{
	snprintf(plan->note, sizeof(plan->note), "%s", note);
}
