/* The control thread: it watches carriers, resolves neighbours, serves the ports' events, and wakes lcores. */
#include "engine/engine.h"
#include "host/descriptors.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

enum {
	CARRIER_CHECK_MS = 50,
	NEIGHBOUR_CHECK_MS = 2,
};

/* An event carries the queue whose wake_fd is readable, or NULL if the thread need only run its tasks again. */
static int watch(struct til_engine *engine, int fd, struct port_queue *queue)
{
	struct epoll_event event = {EPOLLIN, {.ptr = queue}};

	if (fd >= 0 && epoll_ctl(engine->control.epoll, EPOLL_CTL_ADD, fd, &event) && errno != EEXIST)
		return til_fail(-errno, "cannot watch a socket: %s", strerror(errno));
	return 0;
}

void control_wake_on_frames(struct til_lcore *lcore)
{
	/* The descriptor of a device that was removed is readable for ever. */
	for (struct port_queue **queue = lcore->ports.queues; *queue; queue++)
		if (!port_failure((*queue)->port))
			watch(lcore->engine, (*queue)->wake_fd, *queue);
}

void control_wake(struct til_engine *engine)
{
	eventfd_write(engine->control.wake_fd, 1);
}

static void handle(struct til_engine *engine, const struct epoll_event *event)
{
	const struct port_queue *queue = event->data.ptr;

	if (!queue) {
		eventfd_read(engine->control.wake_fd, &(eventfd_t){0});
		return;
	}
	/* An interface that went down leaves an error, which would end every sleep until it is read. */
	if (event->events & EPOLLERR)
		getsockopt(queue->wake_fd, SOL_SOCKET, SO_ERROR, &(int){0}, &(socklen_t){sizeof(int)});
	/* A socket in an epoll set makes every packet slower to deliver, so it is there only while its lcore sleeps. */
	epoll_ctl(engine->control.epoll, EPOLL_CTL_DEL, queue->wake_fd, NULL);
	doorbell_wake(engine->lcores[queue->lcore]->doorbell);
}

/* @return How many milliseconds may pass before the next call, or -1 for any number. */
static int run_tasks(struct til_engine *engine, uint64_t *carriers_due_ns)
{
	unsigned due_ms = engine->network_ports ? CARRIER_CHECK_MS : -1;

	if (til_clock_ns() >= *carriers_due_ns) {
		ports_check_carriers(engine, true);
		*carriers_due_ns = til_clock_ns() + CARRIER_CHECK_MS * UINT64_C(1000000);
	}
	for (struct port **port = engine->ports.ports; port < engine->ports.ports + engine->ports.count; port++)
		if ((*port)->ops->service)
			due_ms = (unsigned)til_min(due_ms, (unsigned)(*port)->ops->service(*port));
	return engine->network_ports && neighbours_look_up(engine) ? NEIGHBOUR_CHECK_MS : (int)due_ms;
}

static void *run(void *context)
{
	struct til_engine *engine = context;
	uint64_t carriers_due_ns = 0;

	while (!engine->control.stopping) {
		struct epoll_event event;

		if (epoll_wait(engine->control.epoll, &event, 1, run_tasks(engine, &carriers_due_ns)) == 1)
			handle(engine, &event);
	}
	return NULL;
}

int control_start(struct til_engine *engine)
{
	struct control *control = &engine->control;

	if ((control->epoll = close_on_fork(epoll_create1(EPOLL_CLOEXEC))) < 0 ||
	    (control->wake_fd = close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0)
		return til_fail(-errno, "cannot open the control thread's descriptors: %s; check ulimit -n",
		                strerror(errno));

	int status = watch(engine, control->wake_fd, NULL);

	for (unsigned index = 0; index < engine->ports.count && !status; index++)
		status = watch(engine, engine->ports.ports[index]->event_fd, NULL);
	if (!status)
		status = til_thread_start(&control->thread, "til-engine", run, engine);
	control->running = !status;
	return status;
}

void control_stop(struct til_engine *engine)
{
	struct control *control = &engine->control;

	if (control->running) {
		control->stopping = true;
		control_wake(engine);
		pthread_join(control->thread, NULL);
	}
	fd_close(&control->epoll);
	fd_close(&control->wake_fd);
}
