/* Finding the scheduler, or becoming it, and waiting for the others. Processes may start in any order. */
#include "cluster/member/driver.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#define POLL_NS (10 * PS_MILLISECOND)
#define CONNECT_NS (3000 * PS_MILLISECOND)
#define REDIAL_NS (1000 * PS_MILLISECOND)
#define BRIEF_ATTEMPT_NS (250 * PS_MILLISECOND)

struct attempt {
	struct ps_member *member;
	uint64_t began_ns;
	uint64_t deadline_ns;
	bool is_redial; /* On the control thread, where the member's closing is the only interruption. */
};

static int check_interrupt(const struct ps_member *member)
{
	if (ps_member_is_interrupted(member))
		return til_fail(-EINTR, "interrupted while joining the job");
	return 0;
}

/* Debian maps a machine's own name to 127.0.1.1, while the other hosts know it by a real address. */
static bool is_debian_hostname_alias(const char *host, const struct addrinfo *address)
{
	const struct sockaddr_in *ipv4 = (const struct sockaddr_in *)address->ai_addr;

	return address->ai_family == AF_INET && ntohl(ipv4->sin_addr.s_addr) == 0x7f000101 &&
	       strcmp(host, "127.0.1.1") != 0;
}

static int listen_on(const char *host, const char *port)
{
	struct addrinfo *addresses;
	int fd = ps_resolve(host, port, &addresses);

	if (fd)
		return fd;
	if (is_debian_hostname_alias(host, addresses))
		((struct sockaddr_in *)addresses->ai_addr)->sin_addr.s_addr = htonl(INADDR_ANY);
	fd = -EADDRNOTAVAIL;
	for (const struct addrinfo *address = addresses; address && (fd == -EADDRNOTAVAIL || fd == -EAFNOSUPPORT);
	     address = address->ai_next)
		fd = ps_socket_listen(address);
	freeaddrinfo(addresses);
	return fd;
}

static int explain_listen_failure(const struct ps_plan *plan, int error)
{
	const char *cure = "";

	if (error == -EAGAIN)
		return til_fail(-EAGAIN, "%s", til_last_error());
	if (error == -EADDRINUSE)
		cure = "; another job may be using it (choose another port in `scheduler`), or a worker that was not "
		       "told `servers`";
	else if (error == -EADDRNOTAVAIL)
		cure = "; give `scheduler` an address of this host, or set `scheduler-listen` if it is reached through "
		       "NAT";
	return til_fail(error, "this process hosts the scheduler and cannot listen on %s: %s%s", plan->address,
	                strerror(-error), cure);
}

/* Returns 1 if this process now hosts the scheduler, 0 if another should, or a negative errno. */
static int try_to_host(struct ps_member *member)
{
	struct ps_plan *plan = &member->plan;
	int listener = -1;

	if (plan->hosting == PS_NEVER_HOSTS)
		return 0;
	if (plan->hosting != PS_ALONE) {
		listener = listen_on(*plan->listen_host ? plan->listen_host : plan->host, plan->port);
		if (listener < 0)
			return plan->hosting == PS_MUST_HOST || listener == -EMFILE
			               ? explain_listen_failure(plan, listener)
			               : 0;
	}
	int fd, status = ps_scheduler_thread_start(&plan->config, listener, plan->launcher_path, &fd,
	                                           &member->driver->scheduler_thread);

	if (!status)
		member->driver->fd = fd;
	return status ? status : 1;
}

static int is_closing(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	bool closing = member->closing;

	pthread_mutex_unlock(&member->lock);
	return closing;
}

static int await_connection(const struct attempt *attempt, int fd)
{
	uint64_t deadline_ns = til_clock_ns() + CONNECT_NS;
	struct pollfd wait = {.fd = fd, .events = POLLOUT};

	while (poll(&wait, 1, POLL_NS / PS_MILLISECOND) <= 0) {
		if (attempt->is_redial ? is_closing(attempt->member) : check_interrupt(attempt->member))
			return -EINTR;
		if (til_clock_ns() >= deadline_ns || til_clock_ns() >= attempt->deadline_ns)
			return -ETIMEDOUT;
	}
	return ps_socket_finish_connect(fd);
}

static int connect_to_scheduler(const struct attempt *attempt)
{
	struct ps_member *member = attempt->member;
	struct addrinfo *addresses;
	int status = ps_resolve(member->plan.host, member->plan.port, &addresses);

	if (status)
		return status;
	for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
		int fd = ps_socket_begin_connect(address);

		status = fd < 0 ? fd : await_connection(attempt, fd);
		if (!status)
			member->driver->fd = fd;
		else if (fd >= 0)
			close(fd);
		if (!status || status == -EINTR)
			break;
	}
	freeaddrinfo(addresses);
	if (status == -EMFILE)
		return til_fail(status, "cannot connect to the scheduler: %s", strerror(-status));
	return !status || status == -EINTR ? status : til_fail(-EAGAIN, "%s", strerror(-status));
}

/* The name is resolved anew each time, as a replacement may have another IP address. */
int ps_join_redial(struct ps_member *member)
{
	return connect_to_scheduler(
	        &(struct attempt){.member = member, .deadline_ns = til_clock_ns() + REDIAL_NS, .is_redial = true});
}

static void report_logical_workers(struct ps_member *member, unsigned *reported)
{
	if (!member->accepted || !member->options.worker_seats || !(member->plan.hello.roles & TIL_PS_WORKER))
		return;
	unsigned logical_workers = member->options.worker_seats(member->options.interrupted_context);

	if (logical_workers > *reported)
		ps_control_send(member, &(struct ps_message){.type = PS_LOGICAL_WORKERS,
		                                             .number = *reported = logical_workers});
}

/* Once this process is accepted it has no deadline here. The scheduler enforces one, as it can name who is missing. */
static int await_welcome(const struct attempt *attempt)
{
	struct ps_member *member = attempt->member;
	bool polled = member->options.interrupted || member->options.worker_seats;
	unsigned logical_workers = 1;
	int status;

	ps_control_connected(member);
	while ((status = ps_member_poll_join(member)) == -EINPROGRESS) {
		uint64_t until_ns = member->accepted ? TIL_NEVER : attempt->deadline_ns + 1000 * PS_MILLISECOND;

		if (til_clock_ns() >= until_ns)
			return til_fail(-EAGAIN, "what listens there does not answer");
		if (check_interrupt(member))
			return -EINTR;
		ps_control_poll(member, polled ? til_clock_ns() + POLL_NS : until_ns);
		if (!member->welcomed)
			report_logical_workers(member, &logical_workers);
	}
	return status;
}

static void hang_up(struct ps_member *member)
{
	if (member->driver->fd >= 0)
		close(member->driver->fd);
	member->driver->fd = -1;
	ps_member_join_again(member);
}

/*
 * This server cannot bind the scheduler's address. It says HELLO to whoever has, claiming to be a scheduler too.
 * A worker that started a job without being told `servers` then fails with an error that both print. Any other
 * scheduler just refuses, and its job goes on.
 */
static int ask_who_has_the_address(struct ps_member *member)
{
	struct attempt brief = {.member = member, .deadline_ns = til_clock_ns() + BRIEF_ATTEMPT_NS};

	member->plan.hello.roles |= TIL_PS_SCHEDULER;

	int status = connect_to_scheduler(&brief);

	if (!status)
		status = await_welcome(&brief);
	return status == -EINVAL || status == -EINTR ? status : explain_listen_failure(&member->plan, -EADDRINUSE);
}

/* One attempt to join. Returns -EAGAIN if another attempt may succeed. */
static int try_once(const struct attempt *attempt)
{
	struct ps_member *member = attempt->member;
	int status = try_to_host(member);

	if (status == -EADDRINUSE && member->plan.hello.roles & TIL_PS_SERVER)
		return ask_who_has_the_address(member);
	if (!status)
		status = connect_to_scheduler(attempt);
	return status < 0 ? status : await_welcome(attempt);
}

/* Pauses for a sixteenth of the time waited so far, so that a slightly late scheduler is found almost at once. */
static void pause_before_retry(struct attempt *attempt)
{
	uint64_t now_ns = til_clock_ns();

	poll(NULL, 0, 1 + (int)(til_min((now_ns - attempt->began_ns) / 16, PS_CLOCK_CHECK_NS) / PS_MILLISECOND));
	attempt->deadline_ns += ps_suspended_ns(now_ns, til_clock_ns());
}

int ps_join_scheduler(struct ps_member *member)
{
	const struct ps_plan *plan = &member->plan;
	struct attempt attempt = {.member = member, .began_ns = til_clock_ns()};
	uint64_t warn_ns = attempt.began_ns + plan->config.slow_warning_ns;
	int status;

	attempt.deadline_ns = attempt.began_ns + plan->hello.join_timeout_ns;
	while ((status = try_once(&attempt)) == -EAGAIN && !member->driver->scheduler_thread) {
		hang_up(member);
		if (til_clock_ns() >= attempt.deadline_ns)
			return til_fail(
			        -ETIMEDOUT,
			        "could not join the scheduler at %s within %.3g s (join-timeout): %s; check that %s "
			        "has started, and that the address is right",
			        plan->address, ps_seconds(plan->hello.join_timeout_ns), til_last_error(),
			        plan->expected_host);
		if (til_clock_ns() >= warn_ns) {
			til_log(TIL_LOG_WARNING, "still waiting for %s at %s: %s", plan->expected_host, plan->address,
			        til_last_error());
			warn_ns = TIL_NEVER;
		}
		if (check_interrupt(member))
			return -EINTR;
		pause_before_retry(&attempt);
	}
	return status;
}
