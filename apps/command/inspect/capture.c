/* `tillite capture`: frames from running processes, as pcap. */
#include "commands.h"
#include "inspect/capture_output.h"
#include "inspect/targets.h"
#include "interrupt.h"
#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const char usage[] =
        "usage: tillite capture [OPTION...] [PID|NAME...]\n\n"
        "Capture the frames of running processes as pcap, without ever holding them up. With none named it\n"
        "takes the servers, which see each frame of a job once, or every process if there is no server.\n\n"
        "  -w, --write FILE        write there; by default to standard output, for `| tshark -r -`\n"
        "  -f, --filter FILTER     keep only the frames that match, as pcap-filter(7) describes\n"
        "  -s, --snap-length SIZE  keep only this much of each frame\n"
        "  -c, --count N           stop after N frames\n"
        "  -d, --duration TIME     stop after this long\n"
        "  --rotate-size SIZE      start a new numbered file rather than grow past this size\n"
        "  --rotate-time TIME      start a new numbered file this often\n"
        "  --keep N                keep only the newest N numbered files\n"
        "  --buffer SIZE           room for each lcore's frames not yet written (default 16M)\n"
        "  -h, --help              show this\n";

enum {
	IDLE_SLEEP_NS = 2000000
};

struct source {
	struct til_capture *capture;
	struct til_captured_frame frame;
	int state; /* What til_capture_next() last gave; 0 again once the frame is written. */
};

struct session {
	const char *filter;
	int64_t count, duration_ns, buffer_bytes;
	struct capture_output output;
	struct source *sources;
	int source_count;
	int64_t frames;
};

static const struct option flags[] = {
        {"write", required_argument, NULL, 'w'},
        {"filter", required_argument, NULL, 'f'},
        {"snap-length", required_argument, NULL, 's'},
        {"count", required_argument, NULL, 'c'},
        {"duration", required_argument, NULL, 'd'},
        {"rotate-size", required_argument, NULL, 'S'},
        {"rotate-time", required_argument, NULL, 'T'},
        {"keep", required_argument, NULL, 'K'},
        {"buffer", required_argument, NULL, 'B'},
        {"help", no_argument, NULL, 'h'},
        {NULL},
};

static int take_option(struct session *session, int found, char **argv)
{
	switch (found) {
	case 'w':
		session->output.path = optarg;
		return 0;
	case 'f':
		session->filter = optarg;
		return 0;
	case 's':
		/* As in tcpdump, 0 is the whole frame. */
		return strcmp(optarg, "0")
		               ? parse_positive("--snap-length", OPTION_SIZE, optarg, &session->output.snap_length)
		               : 0;
	case 'c':
		return parse_positive("--count", OPTION_COUNT, optarg, &session->count);
	case 'd':
		return parse_positive("--duration", OPTION_TIME, optarg, &session->duration_ns);
	case 'S':
		return parse_positive("--rotate-size", OPTION_SIZE, optarg, &session->output.rotate_bytes);
	case 'T':
		return parse_positive("--rotate-time", OPTION_TIME, optarg, &session->output.rotate_ns);
	case 'K':
		return parse_positive("--keep", OPTION_COUNT, optarg, &session->output.keep);
	case 'B':
		return parse_positive("--buffer", OPTION_SIZE, optarg, &session->buffer_bytes);
	case 'h':
		fputs(usage, stdout);
		return 1;
	default:
		return refuse_flag_without_settings(found, argv, flags);
	}
}

/* @return 1 after --help. */
static int parse_options(struct session *session, int argc, char **argv)
{
	for (int found; (found = getopt_long(argc, argv, ":w:f:s:c:d:h", flags, NULL)) != -1;) {
		int result = take_option(session, found, argv);

		if (result)
			return result;
	}
	bool rotates = session->output.rotate_bytes || session->output.rotate_ns;
	bool to_stdout = !strcmp(session->output.path, "-");

	if (rotates && to_stdout)
		return til_fail(-EINVAL, "only files rotate; add -w FILE");
	if (session->output.keep && !rotates)
		return til_fail(-EINVAL, "--keep needs --rotate-size or --rotate-time");
	if (to_stdout && isatty(STDOUT_FILENO))
		return til_fail(-EINVAL, "pcap is not for a terminal; add -w FILE, or `| tshark -r -`");
	return 0;
}

static int keep_servers(struct til_process *targets, int count)
{
	int servers = 0;

	for (int i = 0; i < count; i++)
		if (!strncmp(targets[i].name, "server", strlen("server")))
			targets[servers++] = targets[i];
	return servers ? servers : count;
}

static int attach(struct session *session, char **wanted, int wanted_count)
{
	struct til_capture_options options = {
	        .size = sizeof(options),
	        .filter = session->filter,
	        .snap_length = session->output.snap_length < UINT16_MAX ? (uint32_t)session->output.snap_length : 0,
	        .buffer_bytes = (size_t)session->buffer_bytes,
	};
	struct til_process *targets;
	int count = find_targets(wanted, wanted_count, &targets);

	if (count < 0)
		return count;
	session->source_count = wanted_count ? count : keep_servers(targets, count);
	session->sources = calloc((size_t)count, sizeof(*session->sources));
	int error = session->sources ? 0 : til_fail(-ENOMEM, "out of memory");

	for (int i = 0; !error && i < session->source_count; i++) {
		error = til_capture_open(&targets[i], &options, &session->sources[i].capture);
		if (!error)
			fprintf(stderr, "tillite capture: capturing %s (pid %d)\n", targets[i].name, targets[i].pid);
	}
	free(targets);
	return error;
}

/* The source whose waiting frame is the earliest, or NULL. */
static struct source *earliest(struct session *session, bool *any_alive)
{
	struct source *found = NULL;

	*any_alive = false;
	for (struct source *source = session->sources; source < session->sources + session->source_count; source++) {
		if (source->state == 0)
			source->state = til_capture_next(source->capture, &source->frame);
		*any_alive |= source->state >= 0;
		if (source->state > 0 && (!found || source->frame.time_ns < found->frame.time_ns))
			found = source;
	}
	return found;
}

static uint64_t wall_clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/*
 * Copy frames in time order until the capture ends. Frames from before the end that are still buffered are written too.
 */
static int copy_frames(struct session *session)
{
	uint64_t end_ns = session->duration_ns ? wall_clock_ns() + (uint64_t)session->duration_ns : TIL_NEVER;
	bool any_alive = true;
	int error = 0;

	while (!error && any_alive && (!session->count || session->frames < session->count)) {
		uint64_t now_ns = wall_clock_ns();
		struct source *source = earliest(session, &any_alive);

		if (interrupted && now_ns < end_ns)
			end_ns = now_ns;
		if ((source ? source->frame.time_ns : now_ns) >= end_ns)
			break;
		if (source) {
			error = output_add(&session->output, &source->frame);
			session->frames += !error;
			source->state = 0;
		} else {
			error = output_flush(&session->output);
			sleep_ns(IDLE_SLEEP_NS);
		}
	}
	return error;
}

static int run(struct session *session)
{
	uint64_t dropped = 0;
	int error = output_open(&session->output);

	if (error) {
		output_close(&session->output);
		return error;
	}
	error = copy_frames(session);
	for (int i = 0; i < session->source_count; i++)
		dropped += til_capture_dropped(session->sources[i].capture);
	int closing = output_close(&session->output);

	fprintf(stderr, "tillite capture: %" PRId64 " frames captured, %" PRIu64 " dropped%s\n", session->frames,
	        dropped,
	        dropped ? " for want of room; a filter, --snap-length or a larger --buffer would keep more" : "");
	error = error ? error : closing;
	/* A closed pipe, as from `| head`, is not a failure. */
	return error == -EPIPE || error == -EINTR ? 0 : error;
}

int command_capture(int argc, char **argv)
{
	struct session session = {.output.path = "-"};
	int result = parse_options(&session, argc, argv);

	if (result > 0)
		return 0;
	catch_interruptions();
	if (!result)
		result = attach(&session, argv + optind, argc - optind);
	if (!result)
		result = run(&session);
	if (result)
		fprintf(stderr, "tillite capture: %s\n", til_last_error());
	for (int i = 0; session.sources && i < session.source_count; i++)
		til_capture_close(session.sources[i].capture);
	free(session.sources);
	return !result ? 0 : result == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
}
