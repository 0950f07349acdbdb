/* The checks that need a port: opening it, and testing the path to a peer. */
#include "doctor/checks.h"
#include "interrupt.h"

#include <errno.h>
#include <tillite/path.h>

#define SECOND_NS UINT64_C(1000000000)

/* The check that an error of til_engine_open() or til_engine_reach() belongs to. */
static const char *check_for(int error, const char *otherwise)
{
	switch (-error) {
	case ENODEV:
	case ENETDOWN:
	case EXDEV:
		return "interface";
	case EADDRNOTAVAIL:
	case EADDRINUSE:
		return "address";
	case EPERM:
		return "capabilities";
	case ENETUNREACH:
		return "route";
	default:
		return otherwise;
	}
}

struct til_engine *check_port(const struct til_settings *settings, struct findings *findings)
{
	struct til_engine_options options = {.size = sizeof(options), .settings = settings, .name = "doctor"};
	char address[TIL_ADDRESS_TEXT_MAX];
	struct til_engine *engine;
	int error = til_engine_open(&options, &engine);

	if (error) {
		report_failure(findings, check_for(error, "port"), til_last_error());
		return NULL;
	}
	report(findings, "port", VERDICT_OK,
	       text_of("it opens, and the endpoint is %s", til_address_format(til_engine_address(engine), address)),
	       NULL);
	return engine;
}

static void poll_once(struct til_lcore *lcore, struct til_idle *idle)
{
	unsigned work = til_lcore_receive(lcore);

	work += til_lcore_transmit(lcore);
	til_lcore_idle(lcore, idle, work, til_lcore_now(lcore) + SECOND_NS / 20);
}

static void report_steps(const struct til_path_check *walk, struct findings *findings)
{
	for (int step = 0; step < TIL_PATH_STEPS; step++) {
		const struct til_path_result *result = til_path_check_result(walk, (enum til_path_step)step);

		if (result->verdict == TIL_PATH_FAILED)
			report_failure(findings, result->name, result->text);
		else
			report(findings, result->name,
			       result->verdict == TIL_PATH_PASSED ? VERDICT_OK : VERDICT_SKIPPED, result->text, NULL);
	}
}

void check_path(struct til_engine *engine, const struct til_address *peer, struct findings *findings)
{
	struct til_lcore *lcore = til_engine_lcore(engine, 0);
	struct til_path_check *walk = NULL;
	char address[TIL_ADDRESS_TEXT_MAX];
	struct til_address reached;
	struct til_idle idle = {0};
	int error = til_engine_reach(engine, til_address_format(peer, address), 5 * SECOND_NS, &reached);

	if (!error) {
		til_lcore_receive(lcore);
		error = til_path_check_start(til_lcore_stack(lcore), &reached, 0, &walk);
	}
	if (error) {
		report_failure(findings, check_for(error, "link"), til_last_error());
		return;
	}
	while (!til_path_check_result(walk, TIL_PATH_LINK))
		poll_once(lcore, &idle);
	report_steps(walk, findings);
	til_path_check_destroy(walk);
	poll_once(lcore, &idle);
}

void answer_peers(struct til_engine *engine)
{
	char address[TIL_ADDRESS_TEXT_MAX];
	struct til_idle idle = {0};

	catch_interruptions();
	fprintf(stderr, "\nAnswering until Ctrl-C. On the other host, run: tillite doctor --peer %s\n",
	        shell_word(til_address_format(til_engine_address(engine), address)));
	while (!interrupted)
		poll_once(til_engine_lcore(engine, 0), &idle);
}
