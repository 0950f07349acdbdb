/* A file of recent headers for each of the first connections that fail. */
#include "core/frame.h"
#include "inspect/state.h"

#include <sys/eventfd.h>

void tap_connection_failed(struct tap *tap)
{
	struct inspector *inspector = tap->inspector;

	/* Connections to one peer fail together, and one file shows them all. */
	if (!inspector->failure_folder[0] || tap->seen == tap->seen_at_failure ||
	    atomic_load(&inspector->failures_seen) >= MOST_FAILURE_FILES)
		return;
	unsigned index = atomic_fetch_add(&inspector->failures_seen, 1);

	if (index >= MOST_FAILURE_FILES)
		return;
	struct failure *failure = &inspector->failures[index];

	failure->seen = tap->seen_at_failure = tap->seen;
	memcpy(failure->recent, tap->recent, sizeof(failure->recent));
	atomic_store(&failure->ready, true);
	eventfd_write(inspector->wake_fd, 1);
}

static int write_failure_file(const struct inspector *inspector, const struct failure *failure)
{
	uint64_t first = failure->seen > TAP_RECENT_FRAMES ? failure->seen - TAP_RECENT_FRAMES : 0;
	uint64_t wall_offset_ns = wall_clock_ns() - til_clock_ns();
	struct pcap_file file;
	char stem[128];

	snprintf(stem, sizeof(stem), "tillite-failure-%s-%d", inspector->self.name, inspector->self.pid);
	int error = pcap_file_create(&file, inspector->failure_folder, stem, TAP_HEADER_BYTES);

	if (error)
		return error;
	for (uint64_t i = first; i < failure->seen; i++) {
		const struct recent_frame *frame = &failure->recent[i % TAP_RECENT_FRAMES];
		struct til_frame whole = {.length = frame->length, .external_length = frame->external_length};

		pcap_file_add(&file, frame->time_ns + wall_offset_ns, frame->header,
		              frame->length < TAP_HEADER_BYTES ? frame->length : TAP_HEADER_BYTES,
		              til_frame_wire_length(&whole));
	}
	error = pcap_file_flush(&file);
	if (!error)
		til_log(TIL_LOG_WARNING, "a connection failed; the last %u packet headers are in %s",
		        (unsigned)(failure->seen - first), file.path);
	pcap_file_close(&file);
	return error;
}

void write_failure_files(struct inspector *inspector)
{
	for (struct failure *failure = inspector->failures; failure < inspector->failures + MOST_FAILURE_FILES;
	     failure++)
		if (atomic_exchange(&failure->ready, false) && write_failure_file(inspector, failure))
			til_log(TIL_LOG_WARNING, "%s; set failure-dir to a folder that can be written",
			        til_last_error());
}
