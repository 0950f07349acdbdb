#include "cluster/service.h"

#include "cluster/system.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
	LISTENER,
	DISK_EVENT,
	STOP,
	HOME,
	MAX_SLOTS = 16384,
	READ_BYTES = 1 << 16,
	DISK_FAREWELL_SECONDS = 60
};

#define FAREWELL_NS UINT64_C(1000000000)
#define ACCEPT_PAUSE_NS UINT64_C(1000000000)

struct ps_service {
	struct ps_scheduler *scheduler;
	pthread_t thread;
	pthread_t disk_thread;
	struct ps_disk_job *disk_job; /* While that thread runs. */
	uint64_t accept_again_ns;
	bool home_lost;
	/* Never moved, so that a forked child can read them whatever this thread was doing. */
	atomic_uint slot_count;
	struct pollfd slots[MAX_SLOTS];
	struct ps_control_peer *peers[MAX_SLOTS];
};

/* A job that counts on its timer learns now, and not hours later from a warning, that it cannot save. */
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
	struct ps_service *service = context;
	struct ps_disk_job *job = service->disk_job;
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
	ps_event_signal(service->slots[DISK_EVENT].fd);
	return NULL;
}

/* Returns whether the scheduler has more to say. */
static bool start_disk_job(struct ps_service *service)
{
	struct ps_disk_job *job = ps_scheduler_take_disk_job(service->scheduler);

	if (!job)
		return false;
	service->disk_job = job;
	int status = til_thread_start(&service->disk_thread, "til-manifest", do_disk_job, service);

	if (!status)
		return false;
	service->disk_job = NULL;
	job->status = status;
	snprintf(job->why, sizeof(job->why), "%s", til_last_error());
	ps_scheduler_disk_done(service->scheduler, til_clock_ns());
	return true;
}

static void finish_disk_job(struct ps_service *service)
{
	ps_event_clear(service->slots[DISK_EVENT].fd);
	pthread_join(service->disk_thread, NULL);
	service->disk_job = NULL;
	ps_scheduler_disk_done(service->scheduler, til_clock_ns());
}

static bool add_connection(struct ps_service *service, int fd)
{
	unsigned slot = service->slot_count;
	char address[PS_ADDRESS_SIZE];

	ps_socket_address(fd, address);
	struct ps_control_peer *peer = slot < MAX_SLOTS ? ps_scheduler_accept(service->scheduler, address) : NULL;

	if (!peer) {
		close(fd);
		return false;
	}
	service->slots[slot] = (struct pollfd){.fd = fd, .events = POLLIN};
	service->peers[slot] = peer;
	service->slot_count = slot + 1;
	return true;
}

static void drop_connection(struct ps_service *service, unsigned slot)
{
	unsigned last = service->slot_count - 1;
	struct ps_control_peer *peer = service->peers[slot];
	int fd = service->slots[slot].fd;

	service->home_lost |= slot == HOME;
	service->slots[slot] = service->slots[last];
	service->peers[slot] = service->peers[last];
	service->slot_count = last;
	ps_socket_close(fd);
	ps_scheduler_lose(service->scheduler, peer, til_clock_ns());
}

static void accept_connections(struct ps_service *service)
{
	int fd;

	while ((fd = ps_socket_accept(service->slots[LISTENER].fd)) >= 0)
		if (!add_connection(service, fd))
			return;
	if (fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM || fd == -ENOBUFS) {
		if (!service->accept_again_ns)
			til_log(TIL_LOG_WARNING,
			        "the scheduler cannot take more than %u connections: %s; raise `ulimit -n`",
			        service->slot_count - HOME, strerror(-fd));
		service->accept_again_ns = til_clock_ns() + ACCEPT_PAUSE_NS;
	}
}

static void receive(struct ps_service *service, unsigned slot)
{
	char data[READ_BYTES];
	ssize_t bytes = recv(service->slots[slot].fd, data, sizeof(data), MSG_DONTWAIT);

	if (bytes > 0)
		ps_scheduler_receive(service->scheduler, service->peers[slot], data, (size_t)bytes, til_clock_ns());
	else if (!bytes || (errno != EAGAIN && errno != EINTR))
		drop_connection(service, slot);
}

/* Returns whether a connection went, which may give the others more output. */
static bool transmit(struct ps_service *service, bool *pending)
{
	bool dropped = false;

	*pending = false;
	for (unsigned slot = service->slot_count; slot-- > HOME;) {
		struct ps_bytes *out = ps_control_peer_output(service->peers[slot]);

		/* A broken connection is left for receive() to find, after the peer's last words. */
		if (!ps_socket_flush(service->slots[slot].fd, out))
			ps_bytes_consume(out, ps_bytes_size(out));
		service->slots[slot].events = ps_bytes_size(out) ? POLLIN | POLLOUT : POLLIN;
		*pending |= ps_bytes_size(out) > 0;
		if (ps_control_peer_is_dismissed(service->peers[slot])) {
			drop_connection(service, slot);
			dropped = true;
		}
	}
	return dropped;
}

static void await_events(struct ps_service *service, uint64_t deadline_ns)
{
	bool accepting = !service->home_lost && til_clock_ns() >= service->accept_again_ns;

	if (!accepting && !service->home_lost && service->accept_again_ns < deadline_ns)
		deadline_ns = service->accept_again_ns;
	service->slots[LISTENER].events = accepting ? POLLIN : 0;
	if (poll(service->slots, service->slot_count, ps_milliseconds_until(deadline_ns)) <= 0)
		return;
	for (unsigned slot = service->slot_count; slot-- > HOME;)
		if (service->slots[slot].revents & ~POLLOUT)
			receive(service, slot);
	if (service->slots[DISK_EVENT].revents)
		finish_disk_job(service);
	if (service->slots[STOP].revents) {
		service->slots[STOP].events = 0;
		ps_scheduler_save_and_stop(service->scheduler);
	}
	if (service->slots[LISTENER].revents)
		accept_connections(service);
}

static void *serve(void *context)
{
	struct ps_service *service = context;
	uint64_t farewell_ns = TIL_NEVER;

	for (;;) {
		uint64_t deadline_ns = ps_scheduler_tick(service->scheduler, til_clock_ns());
		bool pending;

		if (start_disk_job(service) || transmit(service, &pending))
			continue;
		if (service->home_lost && farewell_ns == TIL_NEVER)
			farewell_ns = til_clock_ns() + FAREWELL_NS;
		if (service->home_lost && (!pending || til_clock_ns() >= farewell_ns))
			break;
		await_events(service, deadline_ns < farewell_ns ? deadline_ns : farewell_ns);
	}
	return NULL;
}

static void destroy(struct ps_service *service)
{
	if (service->slots[DISK_EVENT].fd >= 0)
		close(service->slots[DISK_EVENT].fd);
	if (service->slots[STOP].fd >= 0)
		close(service->slots[STOP].fd);
	if (service->scheduler)
		ps_scheduler_free(service->scheduler);
	free(service);
}

static void close_sockets(struct ps_service *service)
{
	if (service->slots[LISTENER].fd >= 0)
		close(service->slots[LISTENER].fd);
	while (service->slot_count > HOME)
		ps_socket_close(service->slots[--service->slot_count].fd);
}

static int open_parts(struct ps_service *service, const struct ps_scheduler_config *config, int *home)
{
	int pair[2];

	service->slots[DISK_EVENT] = (struct pollfd){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .events = POLLIN};
	service->scheduler = ps_scheduler_new(config, til_clock_ns());
	if (service->slots[DISK_EVENT].fd < 0 || !service->scheduler ||
	    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair))
		return til_fail(-errno, "cannot start the scheduler: %s", strerror(errno));
	int status = add_connection(service, pair[0])
	                     ? til_thread_start(&service->thread, "til-scheduler", serve, service)
	                     : til_fail(-ENOMEM, "no memory for the scheduler");

	if (status)
		close(pair[1]);
	else
		*home = pair[1];
	return status;
}

int ps_service_start(const struct ps_scheduler_config *config, int listener, const char *stop_path, int *home,
                     struct ps_service **result)
{
	struct ps_service *service = calloc(1, sizeof(*service));

	if (!service) {
		close(listener);
		return til_fail(-ENOMEM, "no memory for the scheduler");
	}
	service->slots[LISTENER].fd = listener;
	/* For writing too, or it would poll as hung up. */
	service->slots[STOP] =
	        (struct pollfd){.fd = open(stop_path, O_RDWR | O_NONBLOCK | O_CLOEXEC), .events = POLLIN};
	service->slot_count = HOME;
	int status = open_parts(service, config, home);

	if (status) {
		close_sockets(service);
		destroy(service);
		return status;
	}
	*result = service;
	return 0;
}

void ps_service_finish(struct ps_service *service)
{
	struct timespec deadline;

	pthread_join(service->thread, NULL);
	close_sockets(service);
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += DISK_FAREWELL_SECONDS;
	if (!service->disk_job || !pthread_timedjoin_np(service->disk_thread, NULL, &deadline)) {
		destroy(service);
		return;
	}
	/* The thread still uses the service, which is therefore never freed. */
	til_log(TIL_LOG_WARNING, "%s does not answer; leaving its checkpoint unfinished",
	        service->disk_job->policy->dir);
	pthread_detach(service->disk_thread);
}

void ps_service_forget(struct ps_service *service)
{
	for (unsigned slot = 0; slot < service->slot_count; slot++)
		close(service->slots[slot].fd);
}
