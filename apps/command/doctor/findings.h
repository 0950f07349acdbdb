/* What the doctor has found, printed as it goes or kept for --json. */
#ifndef TILLITE_COMMAND_FINDINGS_H
#define TILLITE_COMMAND_FINDINGS_H

#include <jansson.h>
#include <tillite/base.h>

/* A warning costs speed on a production profile; a failure stops a job. The others leave the exit status alone. */
enum verdict {
	VERDICT_OK,
	VERDICT_SKIPPED,
	VERDICT_NOTE,
	VERDICT_WARNING,
	VERDICT_FAILED
};

struct findings {
	bool as_json;
	json_t *checks;
	enum verdict worst;
	char first_failure[32];
	bool has_fallback; /* While it is set, a failure only means a slower profile, and so is a warning. */
	char fallback_cause[TIL_ERROR_MAX]; /* The first such failure, or "". */
};

/* @p cure may be NULL. */
void report(struct findings *findings, const char *check, enum verdict verdict, const char *detail, const char *cure);
/* Report a failure from a til_last_error() message. Any text after its first "; " is shown as the cure. */
void report_failure(struct findings *findings, const char *check, const char *message);
/* Print the conclusion. @return The exit status. */
int conclude(struct findings *findings);

#endif
