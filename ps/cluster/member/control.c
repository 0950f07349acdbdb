/* The control thread, which carries a member's bytes over its socket and gives it the time. */
#include "cluster/member/driver.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#define LINGER_NS (1000 * PS_MILLISECOND)

static void wake(struct ps_member *member)
{
	eventfd_write(member->driver->wake_fd, 1);
}

/* The thread that has something to say sends it, and leaves to the control thread only what the kernel does not take.
 */
static void flush(struct ps_member *member)
{
	ps_socket_flush(member->driver->fd, &member->out);
	if (ps_bytes_size(&member->out) || member->out.broken)
		wake(member);
}

void ps_control_attach(struct ps_member *member, struct ps_member_driver *driver)
{
	member->driver = driver;
	member->flush = flush;
	member->wake = wake;
}

void ps_control_connected(struct ps_member *member)
{
	ps_socket_address(member->driver->fd, member->plan.hello.from_address);
	ps_socket_peer_address(member->driver->fd, member->plan.hello.to_address);
	ps_member_connected(member, til_clock_ns());
}

/* Once the member has lost the connection, no other thread uses the descriptor. */
static void hang_up(struct ps_member *member, int error)
{
	int fd = member->driver->fd;

	ps_member_lose(member, error, til_clock_ns());
	member->driver->fd = -1;
	member->driver->tick_ns = 0;
	if (fd >= 0)
		ps_socket_close(fd);
}

static void redial(struct ps_member *member)
{
	int status = ps_join_redial(member);

	if (status)
		hang_up(member, status);
	else
		ps_control_connected(member);
}

static void receive(struct ps_member *member)
{
	char data[PS_READ_BYTES];
	ssize_t bytes = recv(member->driver->fd, data, sizeof(data), MSG_DONTWAIT);

	if (bytes > 0)
		ps_member_receive(member, data, (size_t)bytes, til_clock_ns());
	else if (!bytes || errno == ECONNRESET || errno == EPIPE)
		hang_up(member, 0);
	else if (errno != EAGAIN && errno != EINTR)
		hang_up(member, -errno);
}

void ps_control_poll(struct ps_member *member, uint64_t deadline_ns)
{
	struct ps_member_driver *driver = member->driver;
	struct pollfd waits[] = {{.fd = driver->fd, .events = POLLIN}, {.fd = driver->wake_fd, .events = POLLIN}};

	pthread_mutex_lock(&member->lock);
	ps_socket_flush(driver->fd, &member->out);
	if (ps_bytes_size(&member->out))
		waits[0].events |= POLLOUT;
	pthread_mutex_unlock(&member->lock);
	poll(waits, 2, ps_milliseconds_until(til_min(deadline_ns, driver->tick_ns)));
	if (waits[1].revents)
		eventfd_read(driver->wake_fd, &(eventfd_t){0});
	if (waits[0].revents & ~POLLOUT)
		receive(member);
	driver->tick_ns = ps_member_tick(member, til_clock_ns());
	if (ps_member_connection(member) == PS_CONNECTION_CLOSING)
		hang_up(member, 0);
	else if (member->welcomed && ps_member_connection(member) == PS_CONNECTION_WANTED)
		redial(member);
}

void *ps_control_run(void *context)
{
	struct ps_member *member = context;

	for (;;) {
		pthread_mutex_lock(&member->lock);
		bool done = member->closing || member->disconnected;

		pthread_mutex_unlock(&member->lock);
		if (done)
			return NULL;
		ps_control_poll(member, TIL_NEVER);
	}
}

/* Mail may be queued before GOODBYE, so this waits for as long as the socket takes bytes. */
void ps_control_close(struct ps_member *member)
{
	struct pollfd wait = {.fd = member->driver->fd, .events = POLLOUT};

	if (wait.fd < 0)
		return;
	ps_member_say_goodbye(member);
	while (ps_bytes_size(&member->out) && !member->out.broken && poll(&wait, 1, LINGER_NS / PS_MILLISECOND) > 0)
		ps_socket_flush(wait.fd, &member->out);
	ps_socket_close(wait.fd);
}
