/* The inspector's insides, shared by the files of this folder. */
#ifndef TILLITE_INSPECT_STATE_H
#define TILLITE_INSPECT_STATE_H

#include "inspect/inspector.h"
#include "inspect/pcap_file.h"
#include "inspect/protocol.h"

#include <pthread.h>
#include <time.h>

enum {
	MOST_CAPTURES = 4,
	MOST_CLIENTS = 24,
	MOST_FAILURE_FILES = 4
};

/* The bit of tap.watchers for the pcap setting's file. The bits below it are those of the live captures. */
#define WATCHER_PCAP_SETTING (1u << MOST_CAPTURES)

struct live_capture {
	void *rings; /* NULL while the slot is free. */
	uint32_t ring_bytes;
	uint32_t snap_length;
	uint32_t filter_length;
	struct bpf_insn filter[ATTACH_MAX_FILTER];
};

/* The recent headers as they were when a connection failed. */
struct failure {
	atomic_bool ready;
	uint64_t seen;
	struct recent_frame recent[TAP_RECENT_FRAMES];
};

struct client {
	int fd; /* -1 while the slot is free. */
	bool http;
	int capture; /* The live capture that lasts as long as this connection, or -1. */
	uint64_t deadline_ns;
	size_t received;
	union {
		struct attach_request attach;
		char http[sizeof(struct attach_request)];
	} request;
	char *reply;
	size_t reply_length, sent;
};

struct source {
	til_metrics_source_fn *report;
	void *context;
	struct source *next;
};

struct inspector {
	struct til_process self;
	char address[TIL_ADDRESS_TEXT_MAX];
	unsigned lcores;
	struct tap *taps;

	pthread_t thread;
	bool started;
	atomic_bool stopping;
	int wake_fd, attach_fd, http_fd;
	struct client clients[MOST_CLIENTS];
	struct live_capture captures[MOST_CAPTURES];

	pthread_mutex_t sources_lock;
	struct source *sources;
	struct til_stack *stacks[TIL_MAX_LCORES];

	pthread_mutex_t pcap_lock;
	struct pcap_file pcap;

	char failure_folder[PATH_MAX]; /* "" if none is wanted. */
	atomic_uint failures_seen;
	struct failure failures[MOST_FAILURE_FILES];
};

static inline uint64_t wall_clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

/* Append @p text with '_' for every character not in @p allowed. */
static inline void append_plain(char *to, size_t room, const char *text, const char *allowed)
{
	size_t at = strlen(to);

	for (; *text && at + 1 < room; text++)
		to[at++] = (char)(strchr(allowed, *text) ? *text : '_');
	to[at] = '\0';
}

/* Run every source. Release @p text with free(). */
int inspector_gather(struct inspector *inspector, char **text, size_t *length);

/* @return The capture's slot, and in @p memory_fd its rings, or an error. */
int live_capture_start(struct inspector *inspector, const struct attach_request *request, int *memory_fd);
void live_capture_stop(struct inspector *inspector, int slot);
void write_failure_files(struct inspector *inspector);

int listen_for_attach(struct til_process *self);
int listen_for_http(const char *host_and_port, const char *place);

/* Wait for something to happen on the sockets, and deal with it. */
void clients_serve(struct inspector *inspector);
void client_drop(struct inspector *inspector, struct client *client);

#endif
