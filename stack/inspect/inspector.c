#include "inspect/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static void *inspect(void *context)
{
	struct inspector *inspector = context;

	while (!atomic_load(&inspector->stopping)) {
		clients_serve(inspector);
		write_failure_files(inspector);
	}
	return NULL;
}

static int start_thread(struct inspector *inspector)
{
	int status = til_thread_start(&inspector->thread, "til-inspect", inspect, inspector);

	inspector->started = !status;
	return status;
}

static int open_sockets(struct inspector *inspector, const struct til_settings *settings, int metrics_socket)
{
	const char *http = til_settings_text(settings, "metrics-listen");

	inspector->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (inspector->wake_fd < 0)
		return til_fail(-errno, "cannot make an eventfd: %s", strerror(errno));
	inspector->attach_fd = listen_for_attach(&inspector->self);
	if (inspector->attach_fd < 0)
		return inspector->attach_fd;
	if (metrics_socket)
		inspector->http_fd = fcntl(metrics_socket, F_DUPFD_CLOEXEC, 0);
	if (*http && inspector->http_fd < 0)
		inspector->http_fd = listen_for_http(http, til_settings_place(settings, "metrics-listen"));
	return *http && inspector->http_fd < 0 ? inspector->http_fd : 0;
}

static int open_files(struct inspector *inspector, const struct til_settings *settings)
{
	const char *failures = til_settings_text(settings, "failure-dir"), *temporary = getenv("TMPDIR");
	const char *folder = til_settings_text(settings, "pcap");
	char stem[96];

	if (!*failures)
		failures = temporary && *temporary ? temporary : "/tmp";
	if (strcmp(failures, "none") != 0)
		snprintf(inspector->failure_folder, sizeof(inspector->failure_folder), "%s", failures);
	if (!*folder)
		return 0;
	snprintf(stem, sizeof(stem), "%s-%d", inspector->self.name, inspector->self.pid);
	int error = pcap_file_create(&inspector->pcap, folder, stem, UINT16_MAX);

	if (error)
		return til_fail(error, "%s: %s", til_settings_place(settings, "pcap"), til_last_error());
	for (unsigned lcore = 0; lcore < inspector->lcores; lcore++)
		inspector->taps[lcore].watchers = WATCHER_PCAP_SETTING;
	return 0;
}

static struct inspector *allocate(const struct inspector_options *options)
{
	unsigned lcores = options->lcores ? options->lcores : 1;
	struct inspector *inspector = calloc(1, sizeof(*inspector));
	struct tap *taps = aligned_alloc(_Alignof(struct tap), lcores * sizeof(*taps));
	const char *name = options->name && *options->name ? options->name : program_invocation_short_name;

	if (!inspector || !taps) {
		free(inspector);
		free(taps);
		return NULL;
	}
	for (unsigned lcore = 0; lcore < lcores; lcore++)
		taps[lcore] = (struct tap){.lcore = lcore, .inspector = inspector};
	for (int i = 0; i < MOST_CLIENTS; i++)
		inspector->clients[i].fd = inspector->clients[i].capture = -1;
	inspector->lcores = lcores;
	inspector->taps = taps;
	inspector->wake_fd = inspector->attach_fd = inspector->http_fd = -1;
	inspector->self = (struct til_process){.pid = getpid(), .uid = geteuid()};
	append_plain(inspector->self.name, sizeof(inspector->self.name), *name ? name : "tillite",
	             LETTERS_AND_DIGITS "-.");
	if (options->address)
		til_address_format(options->address, inspector->address);
	pthread_mutex_init(&inspector->sources_lock, NULL);
	pthread_mutex_init(&inspector->pcap_lock, NULL);
	return inspector;
}

int inspector_open(const struct inspector_options *options, struct inspector **inspector)
{
	struct inspector *opened = allocate(options);

	if (!opened)
		return til_fail(-ENOMEM, "no memory for the inspector");
	int error = open_sockets(opened, options->settings, options->metrics_socket);

	if (!error)
		error = open_files(opened, options->settings);
	if (!error)
		error = start_thread(opened);
	if (error)
		inspector_close(opened);
	*inspector = error ? NULL : opened;
	return error;
}

static void close_sockets(struct inspector *inspector)
{
	int *fds[] = {&inspector->wake_fd, &inspector->attach_fd, &inspector->http_fd};

	for (size_t i = 0; i < sizeof(fds) / sizeof(fds[0]); i++) {
		if (*fds[i] >= 0)
			close(*fds[i]);
		*fds[i] = -1;
	}
}

void inspector_close(struct inspector *inspector)
{
	if (!inspector)
		return;
	if (inspector->started) {
		atomic_store(&inspector->stopping, true);
		eventfd_write(inspector->wake_fd, 1);
		pthread_join(inspector->thread, NULL);
	}
	write_failure_files(inspector);
	for (int i = 0; i < MOST_CLIENTS; i++)
		if (inspector->clients[i].fd >= 0)
			client_drop(inspector, &inspector->clients[i]);
	close_sockets(inspector);
	pcap_file_close(&inspector->pcap);
	while (inspector->sources)
		inspector_remove_source(inspector, inspector->sources->report, inspector->sources->context);
	pthread_mutex_destroy(&inspector->sources_lock);
	pthread_mutex_destroy(&inspector->pcap_lock);
	free(inspector->taps);
	free(inspector);
}

void inspector_forget(struct inspector *inspector)
{
	if (!inspector)
		return;
	close_sockets(inspector);
	for (int i = 0; i < MOST_CLIENTS; i++) {
		if (inspector->clients[i].fd >= 0)
			close(inspector->clients[i].fd);
		inspector->clients[i].fd = -1;
	}
	if (inspector->pcap.dumper) {
		/* Discard the buffer, or the child's exit() would write the parent's unflushed frames again. */
		FILE *stream = pcap_dump_file(inspector->pcap.dumper);

		__fpurge(stream);
		close(fileno(stream));
		inspector->pcap.dumper = NULL;
	}
}

struct tap *inspector_tap(struct inspector *inspector, unsigned lcore)
{
	return &inspector->taps[lcore];
}
