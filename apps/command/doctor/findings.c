#include "doctor/findings.h"
#include "doctor/text.h"

#include <stdlib.h>
#include <string.h>

enum {
	EXIT_WARNINGS = 3
};

static const char *const verdict_names[] = {"ok", "skipped", "note", "warning", "failed"};

/* A message may quote bytes that are not UTF-8, which JSON cannot hold. */
static json_t *json_text(const char *text)
{
	json_t *string = text ? json_string(text) : json_null();
	char ascii[2 * TIL_ERROR_MAX] = "";

	if (string)
		return string;
	for (size_t i = 0; text[i] && i < sizeof(ascii) - 1; i++)
		ascii[i] = (char)(text[i] & 0x80 ? '?' : text[i]);
	return json_string(ascii);
}

void report(struct findings *findings, const char *check, enum verdict verdict, const char *detail, const char *cure)
{
	if (verdict == VERDICT_FAILED && findings->has_fallback) {
		verdict = VERDICT_WARNING;
		if (!*findings->fallback_cause)
			snprintf(findings->fallback_cause, sizeof(findings->fallback_cause), "%s", detail);
	}
	if (verdict == VERDICT_FAILED && findings->worst != VERDICT_FAILED)
		snprintf(findings->first_failure, sizeof(findings->first_failure), "%s", check);
	if (verdict > findings->worst)
		findings->worst = verdict;
	if (findings->as_json) {
		if (!findings->checks)
			findings->checks = json_array();
		json_array_append_new(findings->checks,
		                      json_pack("{sssssoso}", "check", check, "status", verdict_names[verdict],
		                                "detail", json_text(detail), "cure", json_text(cure)));
		return;
	}
	printf("%-8s %-14s %s\n", verdict == VERDICT_FAILED ? "FAILED" : verdict_names[verdict], check, detail);
	if (cure)
		printf("%-8s %14s %s\n", "", "cure:", cure);
	fflush(stdout);
}

static const char *usual_cure(const char *check)
{
	static const char *const cures[][2] = {
	        {"settings", "correct it; `man tillite.ini` describes each setting"},
	        {"route", "add a route with `ip route add`, or set TILLITE_GATEWAY"},
	        {"echo", "check that the peer is up and has a route back"},
	        {"connection",
	         "run `tillite doctor --listen` on the peer, and open the UDP port in every firewall on the way"},
	        {"transfer", "watch `tillite top --all` at both ends for the counter that grows"},
	};

	for (size_t i = 0; i < sizeof(cures) / sizeof(cures[0]); i++)
		if (!strcmp(check, cures[i][0]))
			return cures[i][1];
	return "--log-level debug shows each step";
}

void report_failure(struct findings *findings, const char *check, const char *message)
{
	const char *cure = strstr(message, "; ");

	report(findings, check, VERDICT_FAILED, cure ? text_of("%.*s", (int)(cure - message), message) : message,
	       cure ? cure + 2 : usual_cure(check));
}

int conclude(struct findings *findings)
{
	enum verdict overall = findings->worst < VERDICT_WARNING ? VERDICT_OK : findings->worst;

	if (findings->as_json) {
		json_t *whole = json_pack("{ssss?so?}", "status", verdict_names[overall], "first_failure",
		                          overall == VERDICT_FAILED ? findings->first_failure : NULL, "checks",
		                          findings->checks);

		json_dumpf(whole, stdout, 0);
		putchar('\n');
		json_decref(whole);
	} else if (overall == VERDICT_FAILED) {
		printf("\nThe first check to fail is: %s.\n", findings->first_failure);
	} else {
		puts(overall == VERDICT_OK ? "\nAll is well." : "\nA job will run, but the warnings cost speed.");
	}
	return overall == VERDICT_OK ? EXIT_SUCCESS : overall == VERDICT_WARNING ? EXIT_WARNINGS : EXIT_FAILURE;
}
