#include "doctor/plan.h"

#include <string.h>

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

void plan_note(struct plan *plan, const char *note)
{
	snprintf(plan->note, sizeof(plan->note), "%s", note);
}
