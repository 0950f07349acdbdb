/* When to try a connection again, and when to report that it cannot be made. Only jobs with replicas do either. */
#ifndef PS_REDIAL_H
#define PS_REDIAL_H

#include <stdio.h>
#include <tillite/base.h>

#define PS_REDIAL_FIRST_NS UINT64_C(1000000)
#define PS_REDIAL_REPORT_NS UINT64_C(1000000000)
/* Of one try. It is the default of `peer-timeout`, so a dead link is reported as soon as it is for a connection. */
#define PS_REDIAL_TIMEOUT_NS UINT64_C(10000000000)

/*
 * A connection notices a dead link only while something on it is unacknowledged. To tell whose link it is, the
 * scheduler must hear from both the workers and the primaries at about the same time. So both probe quiet connections
 * this often.
 */
#define PS_PROBE_NS UINT64_C(250000000)

struct ps_redial {
	uint64_t since_ns;  /* When the connection was first seen to be missing; 0 until then. */
	uint64_t dial_ns;   /* When to try again; 0 until the latest failure has been seen. */
	uint64_t report_ns; /* When to report next. */
	bool keeps_failing; /* A try has failed long after the first, so this is no refusal at the start. */
	char why[TIL_ERROR_MAX];
};

/* May be called from an event handler, which does not know the time. */
static inline void ps_redial_note_failure(struct ps_redial *redial, const char *why)
{
	snprintf(redial->why, sizeof(redial->why), "%s", why);
	redial->dial_ns = 0;
}

/* Give the latest failure its time. The pause is an eighth of the time waited, so a peer that is slightly late is found
 * soon. */
static inline void ps_redial_stamp(struct ps_redial *redial, uint64_t now_ns)
{
	if (!redial->since_ns) {
		redial->since_ns = now_ns;
		redial->report_ns = now_ns + PS_REDIAL_REPORT_NS;
	}
	if (redial->dial_ns)
		return;
	redial->keeps_failing = now_ns - redial->since_ns >= PS_REDIAL_REPORT_NS / 2;
	redial->dial_ns = now_ns + til_min(PS_REDIAL_FIRST_NS + (now_ns - redial->since_ns) / 8, PS_REDIAL_REPORT_NS);
}

/* True once a second, from a second after the connection was first missing, but not for a try that is only slow. */
static inline bool ps_redial_must_report(struct ps_redial *redial, uint64_t now_ns, bool is_dialling)
{
	if (now_ns < redial->report_ns)
		return false;
	redial->report_ns = now_ns + PS_REDIAL_REPORT_NS;
	return !is_dialling || redial->keeps_failing;
}

#endif
