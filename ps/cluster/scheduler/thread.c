#include "cluster/scheduler/thread.h"

#include "cluster/sockets.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The fixed places in `fds`. Connections follow, this process's own first. */
enum {
	LISTENER,
	DISK_EVENT,
	STOP,
	LOCAL,
	MAX_FDS = 16384,

	DISK_LINGER_SECONDS = 60
};

#define LINGER_NS UINT64_C(1000000000)
#define ACCEPT_PAUSE_NS UINT64_C(1000000000)

struct ps_scheduler_thread {
	struct ps_scheduler *scheduler;
	pthread_t thread;
	pthread_t disk_thread;
	struct ps_disk_job *disk_job; /* While that thread runs. */
	uint64_t accept_again_ns;
	bool local_lost;
	/* A fixed array, so that a forked child can close these whatever this thread was doing at the fork. */
	atomic_uint fd_count;
	struct pollfd fds[MAX_FDS];
	struct ps_control_peer *peers[MAX_FDS];
};

/* With timed checkpoints, an unusable folder fails the start, rather than giving a warning hours later. */
static int try_folder(const struct ps_checkpoint_policy *policy)
{
	uint64_t number;
	int status = policy->every_ns ? ps_checkpoint_prepare(policy->dir, &number) : 0;

	if (policy->every_ns && !status)
		ps_checkpoint_discard(policy->dir, number);
	return status;
}

static int find_newest(struct ps_disk_job *job)
{
	int status = ps_checkpoint_newest(job->policy->dir, &job->summary);

	if (status < 0)
		return til_fail(status, "cannot resume: %s", til_last_error());
	status = try_folder(job->policy);
	return status < 0 ? til_fail(status, "cannot use `checkpoint-dir`: %s", til_last_error()) : 0;
}

static void *do_disk_job(void *context)
{
	struct ps_scheduler_thread *thread = context;
	struct ps_disk_job *job = thread->disk_job;
	const char *dir = job->policy->dir;

	job->status = 0;
	if (job->task == PS_DISK_FIND_NEWEST)
		job->status = find_newest(job);
	else if (job->task == PS_DISK_PREPARE)
		job->status = ps_checkpoint_prepare(dir, &job->summary.number);
	else if (job->task == PS_DISK_COMMIT)
		job->status =
		        ps_checkpoint_commit(dir, &job->summary, job->receipts, job->shard_count, job->policy->keep);
	else
		ps_checkpoint_discard(dir, job->summary.number);
	snprintf(job->why, sizeof(job->why), "%s", til_last_error());
	eventfd_write(thread->fds[DISK_EVENT].fd, 1);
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
	ps_scheduler_disk_done(thread->scheduler, til_clock_ns());
	return true;
}

static void finish_disk_job(struct ps_scheduler_thread *thread)
{
	eventfd_read(thread->fds[DISK_EVENT].fd, &(eventfd_t){0});
	pthread_join(thread->disk_thread, NULL);
	thread->disk_job = NULL;
	ps_scheduler_disk_done(thread->scheduler, til_clock_ns());
}

static bool add_connection(struct ps_scheduler_thread *thread, int fd)
{
	unsigned index = thread->fd_count;
	char address[PS_ADDRESS_SIZE];

	ps_socket_address(fd, address);
	struct ps_control_peer *peer = index < MAX_FDS ? ps_scheduler_accept(thread->scheduler, address) : NULL;

	if (!peer) {
		close(fd);
		return false;
	}
	thread->fds[index] = (struct pollfd){.fd = fd, .events = POLLIN};
	thread->peers[index] = peer;
	thread->fd_count = index + 1;
	return true;
}

static void drop_connection(struct ps_scheduler_thread *thread, unsigned index)
{
	unsigned last = thread->fd_count - 1;
	struct ps_control_peer *peer = thread->peers[index];
	int fd = thread->fds[index].fd;

	thread->local_lost |= index == LOCAL;
	thread->fds[index] = thread->fds[last];
	thread->peers[index] = thread->peers[last];
	thread->fd_count = last;
	ps_socket_close(fd);
	ps_scheduler_lose(thread->scheduler, peer, til_clock_ns());
}

static void accept_connections(struct ps_scheduler_thread *thread)
{
	int fd;

	while ((fd = ps_socket_accept(thread->fds[LISTENER].fd)) >= 0)
		if (!add_connection(thread, fd))
			return;
	if (fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM || fd == -ENOBUFS) {
		if (!thread->accept_again_ns)
			til_log(TIL_LOG_WARNING,
			        "the scheduler cannot take more than %u connections: %s; raise `ulimit -n`",
			        thread->fd_count - LOCAL, strerror(-fd));
		thread->accept_again_ns = til_clock_ns() + ACCEPT_PAUSE_NS;
	}
}

static void receive(struct ps_scheduler_thread *thread, unsigned index)
{
	char data[PS_READ_BYTES];
	ssize_t bytes = recv(thread->fds[index].fd, data, sizeof(data), MSG_DONTWAIT);

	if (bytes > 0)
		ps_scheduler_receive(thread->scheduler, thread->peers[index], data, (size_t)bytes, til_clock_ns());
	else if (!bytes || (errno != EAGAIN && errno != EINTR))
		drop_connection(thread, index);
}

/* Returns whether it closed a connection, which may give the other connections more output. */
static bool transmit(struct ps_scheduler_thread *thread, bool *pending)
{
	bool dropped = false;

	*pending = false;
	for (unsigned index = thread->fd_count; index-- > LOCAL;) {
		struct ps_bytes *out = ps_control_peer_output(thread->peers[index]);

		ps_socket_flush(thread->fds[index].fd, out);
		thread->fds[index].events = ps_bytes_size(out) ? POLLIN | POLLOUT : POLLIN;
		*pending |= ps_bytes_size(out) > 0;
		if (ps_control_peer_is_closing(thread->peers[index])) {
			drop_connection(thread, index);
			dropped = true;
		}
	}
	return dropped;
}

static void await_events(struct ps_scheduler_thread *thread, uint64_t deadline_ns)
{
	bool accepting = !thread->local_lost && til_clock_ns() >= thread->accept_again_ns;

	if (!accepting && !thread->local_lost && thread->accept_again_ns < deadline_ns)
		deadline_ns = thread->accept_again_ns;
	thread->fds[LISTENER].events = accepting ? POLLIN : 0;
	if (poll(thread->fds, thread->fd_count, ps_milliseconds_until(deadline_ns)) <= 0)
		return;
	for (unsigned index = thread->fd_count; index-- > LOCAL;)
		if (thread->fds[index].revents & ~POLLOUT)
			receive(thread, index);
	if (thread->fds[DISK_EVENT].revents)
		finish_disk_job(thread);
	if (thread->fds[STOP].revents) {
		thread->fds[STOP].events = 0;
		ps_scheduler_save_and_stop(thread->scheduler);
	}
	if (thread->fds[LISTENER].revents)
		accept_connections(thread);
}

static void *serve(void *context)
{
	struct ps_scheduler_thread *thread = context;
	uint64_t linger_until_ns = TIL_NEVER;

	for (;;) {
		uint64_t deadline_ns = ps_scheduler_tick(thread->scheduler, til_clock_ns());
		bool pending;

		if (start_disk_job(thread) || transmit(thread, &pending))
			continue;
		if (thread->local_lost && linger_until_ns == TIL_NEVER)
			linger_until_ns = til_clock_ns() + LINGER_NS;
		if (thread->local_lost && (!pending || til_clock_ns() >= linger_until_ns))
			break;
		await_events(thread, til_min(deadline_ns, linger_until_ns));
	}
	return NULL;
}

static void destroy(struct ps_scheduler_thread *thread)
{
	for (unsigned index = DISK_EVENT; index <= STOP; index++)
		if (thread->fds[index].fd >= 0)
			close(thread->fds[index].fd);
	if (thread->scheduler)
		ps_scheduler_free(thread->scheduler);
	free(thread);
}

static void close_sockets(struct ps_scheduler_thread *thread)
{
	if (thread->fds[LISTENER].fd >= 0)
		close(thread->fds[LISTENER].fd);
	while (thread->fd_count > LOCAL)
		ps_socket_close(thread->fds[--thread->fd_count].fd);
}

static int open_parts(struct ps_scheduler_thread *thread, const struct ps_scheduler_config *config, int *local)
{
	int pair[2];

	thread->fds[DISK_EVENT] = (struct pollfd){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .events = POLLIN};
	thread->scheduler = ps_scheduler_new(config, til_clock_ns());
	if (thread->fds[DISK_EVENT].fd < 0 || !thread->scheduler ||
	    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair))
		return til_fail(-errno, "cannot start the scheduler: %s", strerror(errno));
	int status = add_connection(thread, pair[0]) ? til_thread_start(&thread->thread, "til-scheduler", serve, thread)
	                                             : til_fail(-ENOMEM, "no memory for the scheduler");

	if (status)
		close(pair[1]);
	else
		*local = pair[1];
	return status;
}

int ps_scheduler_thread_start(const struct ps_scheduler_config *config, int listener, const char *stop_path, int *local,
                              struct ps_scheduler_thread **result)
{
	struct ps_scheduler_thread *thread = calloc(1, sizeof(*thread));

	if (!thread) {
		close(listener);
		return til_fail(-ENOMEM, "no memory for the scheduler");
	}
	thread->fds[LISTENER].fd = listener;
	/* Opened for writing too, because a FIFO with no writer polls as hung up. */
	thread->fds[STOP] = (struct pollfd){.fd = open(stop_path, O_RDWR | O_NONBLOCK | O_CLOEXEC), .events = POLLIN};
	thread->fd_count = LOCAL;
	int status = open_parts(thread, config, local);

	if (status) {
		close_sockets(thread);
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
	close_sockets(thread);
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

void ps_scheduler_thread_close_in_child(struct ps_scheduler_thread *thread)
{
	for (unsigned index = 0; index < thread->fd_count; index++)
		close(thread->fds[index].fd);
}
