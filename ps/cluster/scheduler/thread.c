#include "cluster/scheduler/thread.h"

#include "cluster/scheduler/disk.h"
#include "cluster/sockets.h"
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <tillite/background.h>
#include <unistd.h>

/* The fixed places in `sources`. Connections follow, this process's own first. */
enum {
	EPOLL,
	LISTENER,
	DISK_EVENT,
	LAUNCHER,
	LOCAL,
	MAX_SOURCES = 16384,
	EVENT_BATCH = 256,
	DISK_LINGER_SECONDS = 60
};

#define LINGER_NS UINT64_C(1000000000)
#define ACCEPT_PAUSE_NS UINT64_C(1000000000)

struct source {
	int fd;           /* Or -1. */
	bool awaits_room; /* It has output that the kernel has not taken. */
	struct ps_control_peer *peer;
	struct source *next_free;
};

struct ps_scheduler_thread {
	struct ps_scheduler *scheduler;
	pthread_t thread;
	pthread_t disk_thread;
	struct ps_disk_job *disk_job; /* While that thread runs. */
	uint64_t clock_ns;            /* The latest reading of the system's clock. */
	uint64_t suspended_ns;
	atomic_int folder_lock;           /* The descriptor that locks checkpoint-dir, or -1. */
	char launcher_path[PS_PATH_SIZE]; /* "" without `tillite run`, and once that has been told how the job ended. */
	uint64_t accept_again_ns;         /* While accepting is paused; else TIL_NEVER. */
	unsigned awaiting_room;
	bool has_warned;
	bool local_lost;
	struct source *free_sources;
	/* A fixed array, so that a forked child can close these whatever this thread was doing at the fork. */
	atomic_uint source_count;
	struct source sources[MAX_SOURCES];
};

/* The scheduler's time, which stands still while the process is suspended. */
static uint64_t now(struct ps_scheduler_thread *thread)
{
	uint64_t clock_ns = til_clock_ns(), paused_ns = ps_suspended_ns(thread->clock_ns, clock_ns);

	if (paused_ns && thread->scheduler)
		ps_scheduler_note_pause(thread->scheduler, paused_ns);
	thread->suspended_ns += paused_ns;
	thread->clock_ns = clock_ns;
	return clock_ns - thread->suspended_ns;
}

/* Returns whether it succeeded. */
static bool watch(struct ps_scheduler_thread *thread, int operation, struct source *source, uint32_t events)
{
	return source->fd < 0 || !epoll_ctl(thread->sources[EPOLL].fd, operation, source->fd,
	                                    &(struct epoll_event){events, {.ptr = source}});
}

static void *do_disk_job(void *context)
{
	struct ps_scheduler_thread *thread = context;

	til_background_begin("checkpoint");
	ps_disk_job_run(thread->disk_job, &thread->folder_lock);
	til_background_end();
	eventfd_write(thread->sources[DISK_EVENT].fd, 1);
	return NULL;
}

/* Returns true if the job failed to start, in which case the scheduler may have new output. */
static bool start_disk_job(struct ps_scheduler_thread *thread)
{
	struct ps_disk_job *job = ps_scheduler_take_disk_job(thread->scheduler);

	if (!job)
		return false;
	thread->disk_job = job;
	int status = til_thread_start(&thread->disk_thread, "til-manifest", do_disk_job, thread);

	if (!status)
		return false;
	thread->disk_job = NULL;
	job->status = status;
	snprintf(job->why, sizeof(job->why), "%s", til_last_error());
	ps_scheduler_disk_done(thread->scheduler, now(thread));
	return true;
}

static void finish_disk_job(struct ps_scheduler_thread *thread)
{
	eventfd_read(thread->sources[DISK_EVENT].fd, &(eventfd_t){0});
	pthread_join(thread->disk_thread, NULL);
	thread->disk_job = NULL;
	ps_scheduler_disk_done(thread->scheduler, now(thread));
}

static bool add_connection(struct ps_scheduler_thread *thread, int fd)
{
	bool reuses = thread->free_sources;
	struct source *source = reuses ? thread->free_sources : &thread->sources[thread->source_count];
	char address[PS_ADDRESS_SIZE];

	if (source < thread->sources + MAX_SOURCES) {
		ps_socket_address(fd, address);
		source->fd = fd;
		if (watch(thread, EPOLL_CTL_ADD, source, EPOLLIN) &&
		    (source->peer = ps_scheduler_accept(thread->scheduler, address, source))) {
			ps_socket_peer_address(fd, address);
			ps_control_peer_set_source(source->peer, address);
			thread->free_sources = source->next_free;
			thread->source_count += !reuses;
			return true;
		}
		watch(thread, EPOLL_CTL_DEL, source, 0);
		source->fd = -1;
	}
	close(fd);
	return false;
}

static void await_room(struct ps_scheduler_thread *thread, struct source *source, bool awaits)
{
	if (source->awaits_room == awaits)
		return;
	source->awaits_room = awaits;
	thread->awaiting_room += awaits ? 1 : -1;
	watch(thread, EPOLL_CTL_MOD, source, awaits ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static void drop_connection(struct ps_scheduler_thread *thread, struct source *source)
{
	struct source gone = *source;

	thread->local_lost |= source == &thread->sources[LOCAL];
	await_room(thread, source, false);
	/* Closing alone would leave it watched for as long as a child process has a copy. */
	watch(thread, EPOLL_CTL_DEL, source, 0);
	*source = (struct source){.fd = -1, .next_free = thread->free_sources};
	thread->free_sources = source;
	ps_socket_close(gone.fd);
	ps_scheduler_lose(thread->scheduler, gone.peer, now(thread));
}

static void pause_accepting(struct ps_scheduler_thread *thread, uint64_t until_ns)
{
	thread->accept_again_ns = until_ns;
	watch(thread, EPOLL_CTL_MOD, &thread->sources[LISTENER], 0);
}

static void accept_connections(struct ps_scheduler_thread *thread)
{
	int fd;

	if (thread->local_lost) {
		pause_accepting(thread, TIL_NEVER);
		return;
	}
	while ((fd = ps_socket_accept(thread->sources[LISTENER].fd)) >= 0)
		if (!add_connection(thread, fd))
			return;
	if (fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM || fd == -ENOBUFS) {
		if (!thread->has_warned)
			til_log(TIL_LOG_WARNING,
			        "the scheduler cannot take more than %u connections: %s; raise `ulimit -n`",
			        thread->source_count - LOCAL, strerror(-fd));
		thread->has_warned = true;
		pause_accepting(thread, now(thread) + ACCEPT_PAUSE_NS);
	}
}

/* Returns false if it has closed the connection. */
static bool transmit(struct ps_scheduler_thread *thread, struct source *source)
{
	struct ps_bytes *out = ps_control_peer_output(source->peer);
	bool closes = ps_control_peer_is_closing(source->peer);

	ps_socket_flush(source->fd, out);
	await_room(thread, source, ps_bytes_size(out));
	if (closes)
		drop_connection(thread, source);
	return !closes;
}

static void serve_connection(struct ps_scheduler_thread *thread, struct source *source, uint32_t events)
{
	char data[PS_READ_BYTES];

	if (events & EPOLLOUT && !transmit(thread, source))
		return;
	ssize_t bytes = recv(source->fd, data, sizeof(data), MSG_DONTWAIT);

	if (bytes > 0)
		ps_scheduler_receive(thread->scheduler, source->peer, data, (size_t)bytes, now(thread));
	else if (!bytes || (errno != EAGAIN && errno != EINTR))
		drop_connection(thread, source);
}

static void serve_launcher(struct ps_scheduler_thread *thread)
{
	int32_t request;

	while (read(thread->sources[LAUNCHER].fd, &request, sizeof(request)) > 0) {
		if (request < 0)
			ps_scheduler_save_and_stop(thread->scheduler);
		else
			ps_scheduler_give_up_on(thread->scheduler, (uint32_t)request, now(thread));
	}
}

static void await_events(struct ps_scheduler_thread *thread, uint64_t deadline_ns)
{
	struct epoll_event events[EVENT_BATCH];
	uint64_t now_ns = now(thread);

	if (now_ns >= thread->accept_again_ns) {
		thread->accept_again_ns = TIL_NEVER;
		watch(thread, EPOLL_CTL_MOD, &thread->sources[LISTENER], EPOLLIN);
	}
	deadline_ns = til_min(deadline_ns, now_ns + PS_CLOCK_CHECK_NS) + thread->suspended_ns;
	int count = epoll_wait(thread->sources[EPOLL].fd, events, EVENT_BATCH, ps_milliseconds_until(deadline_ns));

	for (int i = 0; i < count; i++) {
		struct source *source = events[i].data.ptr;

		if (source == &thread->sources[LISTENER])
			accept_connections(thread);
		else if (source == &thread->sources[DISK_EVENT])
			finish_disk_job(thread);
		else if (source == &thread->sources[LAUNCHER])
			serve_launcher(thread);
		else
			serve_connection(thread, source, events[i].events);
	}
}

/* Tells `tillite run` how the job has ended, by a file. It comes before any node hears, and so before any exits. */
static void mark_outcome(struct ps_scheduler_thread *thread)
{
	char marker[PS_PATH_SIZE + 8];

	if (!*thread->launcher_path || !ps_scheduler_is_over(thread->scheduler))
		return;
	snprintf(marker, sizeof(marker), "%s-%s", thread->launcher_path,
	         ps_scheduler_has_ended_well(thread->scheduler) ? "done" : "failed");
	mknod(marker, S_IFREG | 0600, 0);
	*thread->launcher_path = '\0';
}

static void *serve(void *context)
{
	struct ps_scheduler_thread *thread = context;
	uint64_t linger_until_ns = TIL_NEVER;

	for (;;) {
		uint64_t deadline_ns = ps_scheduler_tick(thread->scheduler, now(thread));
		bool ticks_again = start_disk_job(thread);

		mark_outcome(thread);
		for (struct source *source; (source = ps_scheduler_take_pending(thread->scheduler));)
			ticks_again |= !transmit(thread, source);
		if (ticks_again)
			continue;
		if (thread->local_lost && linger_until_ns == TIL_NEVER)
			linger_until_ns = now(thread) + LINGER_NS;
		if (thread->local_lost && (!thread->awaiting_room || now(thread) >= linger_until_ns))
			return NULL;
		await_events(thread, deadline_ns);
	}
}

static void close_source(struct source *source, bool is_connection)
{
	if (source->fd >= 0 && is_connection)
		ps_socket_close(source->fd);
	else if (source->fd >= 0)
		close(source->fd);
	source->fd = -1;
}

/* All but DISK_EVENT, which the disk thread may still use. */
static void close_sources(struct ps_scheduler_thread *thread)
{
	for (unsigned index = 0; index < thread->source_count; index++)
		if (index != DISK_EVENT)
			close_source(&thread->sources[index], index >= LOCAL);
}

static void destroy(struct ps_scheduler_thread *thread)
{
	close_source(&thread->sources[DISK_EVENT], false);
	if (thread->folder_lock >= 0)
		ps_checkpoint_unlock(thread->folder_lock);
	if (thread->scheduler)
		ps_scheduler_free(thread->scheduler);
	free(thread);
}

static int open_parts(struct ps_scheduler_thread *thread, const struct ps_scheduler_config *config, int *local)
{
	struct source *sources = thread->sources;
	int pair[2];

	sources[EPOLL].fd = epoll_create1(EPOLL_CLOEXEC);
	sources[DISK_EVENT].fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	thread->scheduler = ps_scheduler_new(config, now(thread));
	bool ready = sources[EPOLL].fd >= 0 && sources[DISK_EVENT].fd >= 0 && thread->scheduler;

	for (unsigned index = LISTENER; ready && index < LOCAL; index++)
		ready = watch(thread, EPOLL_CTL_ADD, &sources[index], EPOLLIN);
	if (!ready || socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair))
		return til_fail(-errno, "cannot start the scheduler: %s", strerror(errno));
	int status = add_connection(thread, pair[0]) ? til_thread_start(&thread->thread, "til-scheduler", serve, thread)
	                                             : til_fail(-ENOMEM, "no memory for the scheduler");

	if (status)
		close(pair[1]);
	else
		*local = pair[1];
	return status;
}

int ps_scheduler_thread_start(const struct ps_scheduler_config *config, int listener, const char *launcher_path,
                              int *local, struct ps_scheduler_thread **result)
{
	struct ps_scheduler_thread *thread = calloc(1, sizeof(*thread));

	if (!thread) {
		close(listener);
		return til_fail(-ENOMEM, "no memory for the scheduler");
	}
	thread->clock_ns = til_clock_ns();
	thread->accept_again_ns = TIL_NEVER;
	thread->sources[LISTENER].fd = listener;
	/* Opened for writing too, because a FIFO with no writer polls as hung up. */
	thread->sources[LAUNCHER].fd = open(launcher_path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (thread->sources[LAUNCHER].fd >= 0)
		snprintf(thread->launcher_path, sizeof(thread->launcher_path), "%s", launcher_path);
	thread->folder_lock = -1;
	thread->source_count = LOCAL;
	int status = open_parts(thread, config, local);

	if (status) {
		close_sources(thread);
		destroy(thread);
		return status;
	}
	*result = thread;
	return 0;
}

void ps_scheduler_thread_finish(struct ps_scheduler_thread *thread)
{
	struct timespec deadline;

	pthread_join(thread->thread, NULL);
	close_sources(thread);
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += DISK_LINGER_SECONDS;
	if (!thread->disk_job || !pthread_timedjoin_np(thread->disk_thread, NULL, &deadline)) {
		destroy(thread);
		return;
	}
	/* The disk thread is stuck and still uses this memory, which is therefore never freed. */
	til_log(TIL_LOG_WARNING, "%s does not answer; leaving its checkpoint unfinished",
	        thread->disk_job->policy->dir);
	pthread_detach(thread->disk_thread);
}

const struct ps_checkpoint_stats *ps_scheduler_thread_checkpoint_stats(const struct ps_scheduler_thread *thread)
{
	return ps_scheduler_checkpoint_stats(thread->scheduler);
}

void ps_scheduler_thread_close_in_child(struct ps_scheduler_thread *thread)
{
	if (thread->folder_lock >= 0)
		close(atomic_exchange(&thread->folder_lock, -1));
	for (unsigned index = 0; index < thread->source_count; index++)
		close_source(&thread->sources[index], false);
}
