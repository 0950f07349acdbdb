#include "engine/guest.h"
#include "engine/state.h"
#include "engine/sysfs.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
	CARRIER_CHECK_MS = 50,
	NEIGHBOUR_CHECK_MS = 2,
	SWEEP_MS = 20,
	OUT_OF_FILES_US = 20000
};

static struct epoll_event event_for(enum watch watch, unsigned index)
{
	return (struct epoll_event){
	        .events = watch == WATCH_FRAMES ? EPOLLIN | EPOLLONESHOT : EPOLLIN,
	        .data.u64 = (uint64_t)watch << 32 | index,
	};
}

int control_watch(struct til_engine *engine, int fd, enum watch watch, unsigned index)
{
	struct epoll_event event = event_for(watch, index);

	if (epoll_ctl(engine->control.epoll, EPOLL_CTL_ADD, fd, &event))
		return til_fail(-errno, "cannot watch a socket: %s", strerror(errno));
	return 0;
}

void control_unwatch(struct til_engine *engine, int fd)
{
	epoll_ctl(engine->control.epoll, EPOLL_CTL_DEL, fd, NULL);
}

void control_wake_on_frames(struct til_lcore *lcore)
{
	for (unsigned link = 0; link < lcore->wire_count; link++) {
		struct epoll_event event = event_for(WATCH_FRAMES, lcore->index * TIL_MAX_PORTS + link);

		if (lcore->wires[link]->socket.rings)
			epoll_ctl(lcore->engine->control.epoll, EPOLL_CTL_MOD, lcore->wires[link]->socket.fd, &event);
	}
}

void control_nudge(struct til_engine *engine)
{
	eventfd_write(engine->control.nudge, 1);
}

/* A caller that never speaks loses its place to a later one. */
static void accept_caller(struct til_engine *engine)
{
	struct control *control = &engine->control;
	int fd = greeting_accept(engine->site.listener);

	if (fd == -EMFILE || fd == -ENFILE)
		usleep(OUT_OF_FILES_US);
	if (fd < 0)
		return;

	unsigned place = control->next_caller++ % MAX_CALLERS;

	guest_close(&control->callers[place]);
	if (control_watch(engine, fd, WATCH_CALLER, place))
		guest_close(&fd);
	control->callers[place] = fd;
}

static void hear_caller(struct til_engine *engine, unsigned place)
{
	int fd = engine->control.callers[place];

	if (fd < 0)
		return;
	engine->control.callers[place] = -1;
	control_unwatch(engine, fd);
	peers_answer(engine, fd);
}

static void wake_for_frames(struct til_lcore *lcore, unsigned link, uint32_t events)
{
	int error;

	/* An interface that went down leaves an error, which would end every sleep until it is read. */
	if (events & EPOLLERR)
		getsockopt(lcore->wires[link]->socket.fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)});
	doorbell_wake(lcore->bell);
}

static void handle(struct til_engine *engine, const struct epoll_event *event)
{
	unsigned index = (uint32_t)event->data.u64;
	eventfd_t nudges;

	switch ((enum watch)(event->data.u64 >> 32)) {
	case WATCH_NUDGE:
		eventfd_read(engine->control.nudge, &nudges);
		break;
	case WATCH_LISTENER:
		accept_caller(engine);
		break;
	case WATCH_CALLER:
		hear_caller(engine, index);
		break;
	case WATCH_PEER:
		peers_hang_up(engine, index);
		break;
	case WATCH_FRAMES:
		wake_for_frames(engine->lcores[index / TIL_MAX_PORTS], index % TIL_MAX_PORTS, event->events);
		break;
	}
}

static void check_carriers(struct til_engine *engine)
{
	for (unsigned link = 0; link < engine->wire_count; link++) {
		struct wire *wire = &engine->wires[link];
		bool up = wire_has_carrier(wire, sysfs_root(engine->settings));

		if (up == wire->up)
			continue;
		wire->up = up;
		engine_announce_link(engine, link);
		til_log(up ? TIL_LOG_INFO : TIL_LOG_WARNING, "link %s is %s", wire->name, up ? "up" : "down");
	}
}

/* @return How many milliseconds may pass before the next call, or -1 for any number. */
static int do_chores(struct til_engine *engine, uint64_t *carriers_due_ns)
{
	int pause = engine->wire_count ? CARRIER_CHECK_MS : -1;

	if (engine->wire_count && til_clock_ns() >= *carriers_due_ns) {
		check_carriers(engine);
		*carriers_due_ns = til_clock_ns() + CARRIER_CHECK_MS * UINT64_C(1000000);
	}
	if (peers_sweep(engine))
		pause = SWEEP_MS;
	if (engine->wire_count && neighbours_look_up(engine))
		pause = NEIGHBOUR_CHECK_MS;
	return pause;
}

static void *run(void *context)
{
	struct til_engine *engine = context;
	uint64_t carriers_due_ns = 0;

	while (!engine->control.stopping) {
		struct epoll_event event;

		if (epoll_wait(engine->control.epoll, &event, 1, do_chores(engine, &carriers_due_ns)) == 1)
			handle(engine, &event);
	}
	return NULL;
}

static int watch_packet_sockets(struct til_lcore *lcore)
{
	int status = 0;

	for (unsigned link = 0; link < lcore->wire_count && !status; link++)
		if (lcore->wires[link]->socket.rings)
			status = control_watch(lcore->engine, lcore->wires[link]->socket.fd, WATCH_FRAMES,
			                       lcore->index * TIL_MAX_PORTS + link);
	return status;
}

int control_start(struct til_engine *engine)
{
	struct control *control = &engine->control;
	int status;

	memset(control->callers, -1, sizeof(control->callers));
	control->epoll = guest_adopt(epoll_create1(EPOLL_CLOEXEC));
	control->nudge = guest_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (control->epoll < 0 || control->nudge < 0)
		status = til_fail(-errno, "cannot open the control thread's descriptors: %s; check ulimit -n",
		                  strerror(errno));
	else if (!(status = control_watch(engine, control->nudge, WATCH_NUDGE, 0)))
		status = control_watch(engine, engine->site.listener, WATCH_LISTENER, 0);
	for (unsigned index = 0; index < engine->lcore_count && !status; index++)
		status = watch_packet_sockets(engine->lcores[index]);
	if (status || (status = til_thread_start(&control->thread, "til-engine", run, engine))) {
		guest_close(&control->epoll);
		guest_close(&control->nudge);
	}
	control->running = !status;
	return status;
}

void control_stop(struct til_engine *engine)
{
	struct control *control = &engine->control;

	if (!control->running)
		return;
	control->stopping = true;
	control_nudge(engine);
	pthread_join(control->thread, NULL);
	for (unsigned place = 0; place < MAX_CALLERS; place++)
		guest_close(&control->callers[place]);
	guest_close(&control->epoll);
	guest_close(&control->nudge);
}
