/* `tillite doctor`: is this host ready, and does the path to a peer work? */
#include "commands.h"
#include "doctor/checks.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <netdb.h>
#include <string.h>

static const char usage[] =
        "usage: tillite doctor [OPTION...]\n\n"
        "Check this host for the profile that the settings choose, and give the cure for each finding.\n"
        "The exit status is 0 if all is well, 1 if a job would fail, 3 if it would only be slower, and 2 for\n"
        "a wrong command line.\n\n"
        "  --peer ADDRESS  also walk the path to a host or endpoint: link, route, neighbour, echo, largest\n"
        "                  frame, connection and transfer\n"
        "  --listen        stay, and answer another host's --peer; any running tillite process does too\n"
        "  --json          print one JSON object\n"
        "  -h, --help      show this\n\n";

struct request {
	const char *peer;
	bool listen;
};

/* @return 1 for --help. */
static int parse_options(struct request *request, int argc, char **argv)
{
	static const struct option options[] = {
	        {"peer", required_argument, NULL, 'P'},
	        {"listen", no_argument, NULL, 'L'},
	        {"json", no_argument, NULL, 'J'},
	        {"help", no_argument, NULL, 'h'},
	        {NULL},
	};

	for (int found; (found = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
		request->peer = found == 'P' ? optarg : request->peer;
		request->listen |= found == 'L';
		if (found == '?' || found == ':')
			return refuse_flag(found, argv, options);
		if (found == 'h')
			return 1;
	}
	return optind < argc ? til_settings_unknown_flag(argv[optind], NULL) : 0;
}

/* An address, or a host's name with an optional port. */
static int resolve(const char *text, struct til_address *peer)
{
	struct addrinfo *found;
	char ip[NI_MAXHOST] = "";
	size_t length = strcspn(text, ":");

	if (til_address_parse(text, peer) == 0)
		return 0;
	if (text[strspn(text, "0123456789.:/")] == '\0' || strchr(text, ':') != strrchr(text, ':'))
		return til_fail(-EINVAL, "--peer: %s", til_last_error());
	int error = getaddrinfo(text_of("%.*s", (int)length, text), NULL, NULL, &found);

	if (error)
		return til_fail(-EINVAL, "--peer: cannot find the host \"%s\": %s", text, gai_strerror(error));
	getnameinfo(found->ai_addr, found->ai_addrlen, ip, sizeof(ip), NULL, 0, NI_NUMERICHOST);
	freeaddrinfo(found);
	return til_address_parse(text_of(strchr(ip, ':') ? "[%s]%s" : "%s%s", ip, text + length), peer);
}

/* With no interface named, take the one that the kernel would, and its address too. */
static void choose_interface(struct til_settings *settings, const struct til_address *peer, struct findings *findings)
{
	const char *profile = til_settings_text(settings, "profile");
	/* Endpoints of the local profile make up their addresses in 198.18.0.0/15. */
	bool made_up = til_address_is_ipv4(peer) && peer->ip[12] == 198 && peer->ip[13] >> 1 == 9;
	struct til_route route;

	if (til_settings_given(settings, "interface") || !strcmp(profile, "local") || !strcmp(profile, "custom"))
		return;
	if (made_up && !strcmp(profile, "auto"))
		return;
	if (til_host_route(peer, NULL, &route)) {
		report_failure(findings, "route", til_last_error());
	} else if (strcmp(route.interface, "lo") != 0) {
		til_settings_set(settings, "interface", route.interface);
		if (!til_settings_given(settings, "address"))
			til_settings_set(settings, "address", ip_text(&route.source));
	}
}

static void examine(struct til_settings *settings, const struct til_address *peer, bool listen,
                    struct findings *findings)
{
	static struct machine machine;

	if (!til_settings_given(settings, "log-level"))
		til_log_set_level(TIL_LOG_ERROR);
	if (!til_settings_given(settings, "failure-dir"))
		til_settings_set(settings, "failure-dir", "none");
	if (peer)
		choose_interface(settings, peer, findings);
	if (findings->worst == VERDICT_FAILED)
		return;
	machine_init(&machine, settings);
	check_host(&machine, settings, findings);
	if (findings->worst == VERDICT_FAILED || machine.root[0]) {
		report(findings, "port", VERDICT_SKIPPED,
		       machine.root[0] ? "sysfs-root is not this host's"
		                       : "not opened until the failures above are cured",
		       NULL);
		return;
	}
	struct til_engine *engine = check_port(settings, findings);

	if (!engine)
		return;
	if (peer)
		check_path(engine, peer, findings);
	if (listen)
		answer_peers(engine);
	til_engine_close(engine);
}

int command_doctor(int argc, char **argv)
{
	struct findings findings = {0};
	struct til_settings *settings;
	struct request request = {0};
	struct til_address peer;

	for (int i = 1; i < argc; i++)
		findings.as_json |= !strcmp(argv[i], "--json");
	/* Report invalid settings as a failed check, as they would stop a job too. */
	if (til_settings_load(&argc, argv, &settings)) {
		report_failure(&findings, "settings", til_last_error());
		return conclude(&findings);
	}
	int result = parse_options(&request, argc, argv);

	if (!result && request.peer)
		result = resolve(request.peer, &peer);
	if (result < 0) {
		fprintf(stderr, "tillite doctor: %s\n", til_last_error());
	} else if (result) {
		fputs(usage, stdout);
		til_settings_print_help(stdout);
	} else {
		examine(settings, request.peer ? &peer : NULL, request.listen, &findings);
	}
	til_settings_free(settings);
	return result < 0 ? EXIT_USAGE : result ? 0 : conclude(&findings);
}
