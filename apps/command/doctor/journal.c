#include "doctor/journal.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	JOURNAL_VERSION = 1
};

int journal_load(const struct machine *machine, json_t **changes)
{
	const char *path = machine_path(machine, JOURNAL_PATH);
	json_error_t why;

	if (access(path, F_OK) != 0) {
		*changes = json_array();
		return 0;
	}
	json_t *journal = json_load_file(path, 0, &why);
	bool parsed = journal, known = json_integer_value(json_object_get(journal, "version")) == JOURNAL_VERSION;

	*changes = json_incref(json_object_get(journal, "changes"));
	json_decref(journal);
	if (known && json_is_array(*changes))
		return 0;
	json_decref(*changes);
	*changes = NULL;
	return til_fail(
	        -EBADMSG,
	        "cannot read the record of earlier changes in %s: %s; repair it, or move it away to start afresh", path,
	        parsed ? "it is not of this release's format" : why.text);
}

int journal_save(const struct machine *machine, json_t *changes)
{
	json_t *journal = json_pack("{sisO}", "version", JOURNAL_VERSION, "changes", changes);
	char *text = json_dumps(journal, JSON_INDENT(1));
	json_t *action =
	        json_array_size(changes) ? ACTION("create", JOURNAL_PATH, text) : ACTION("remove", JOURNAL_PATH);
	int error = text ? action_perform(machine, action, NULL)
	                 : til_fail(-EILSEQ, "cannot record a change whose text is not UTF-8");

	json_decref(action);
	free(text);
	json_decref(journal);
	return error;
}

bool journal_has(const json_t *changes, const json_t *change)
{
	for (size_t i = 0; i < json_array_size(changes); i++)
		if (json_equal(json_object_get(json_array_get(changes, i), "key"), json_object_get(change, "key")))
			return true;
	return false;
}
