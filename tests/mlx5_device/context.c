/* Opening a device, the objects that it keeps, and the thread that does the card's work. */
#include "device.h"

#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
	MAX_DEVICES = 8,
	/* A doorbell is a plain store, which wakes nobody. The wait between looks trades latency for CPU time. */
	SHORTEST_WAIT_NS = 50000,
	LONGEST_WAIT_NS = 1000000,
	/* In shorter waits a frame does not wake the thread, which would cost a context switch for each one. */
	QUIET_WAIT_NS = 200000,
	CARRIER_INTERVAL_NS = 10000000
};

/* The thread that opens a device may have been pinned by then, and the card must not compete with that lcore alone. */
static cpu_set_t initial_cpus;

__attribute__((constructor)) static void note_initial_cpus(void)
{
	sched_getaffinity(0, sizeof(initial_cpus), &initial_cpus);
}

void report_violation(struct device *device, const char *format, ...)
{
	char text[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "software mlx5 device: %s\n", text);
	REG(device, violations)++;
}

void *object_create(struct device *device, enum object_type type, size_t size)
{
	struct object *object = calloc(1, size);

	if (!object)
		abort();
	*object = (struct object){device->objects, device, type, ++device->last_number};
	return device->objects = object;
}

void *object_find(const struct device *device, enum object_type type, uint32_t number)
{
	struct object *object = device->objects;

	while (object && (object->number != number || object->type != type))
		object = object->next;
	return object;
}

void object_destroy(struct object *object)
{
	struct object **link = &object->device->objects;

	while (*link != object)
		link = &(*link)->next;
	*link = object->next;
	free(object);
}

/* The driver opens a device after it has freed the list, as libibverbs allows. */
struct ibv_device **list_devices(int *count)
{
	static struct ibv_device devices[MAX_DEVICES];
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof(struct ibv_device *));
	glob_t found = {0};

	if (!list)
		return NULL;
	glob("/sys/class/infiniband/*", 0, NULL, &found);
	for (*count = 0; *count < (int)found.gl_pathc && *count < MAX_DEVICES; ++*count) {
		struct ibv_device *device = list[*count] = &devices[*count];

		snprintf(device->name, sizeof(device->name), "%s", basename(found.gl_pathv[*count]));
		snprintf(device->ibdev_path, sizeof(device->ibdev_path), "%s", found.gl_pathv[*count]);
	}
	globfree(&found);
	return list;
}

static unsigned work(struct device *device)
{
	unsigned done = 0;

	pthread_mutex_lock(&device->lock);
	for (unsigned i = 0; i < device->port_count && !REG(device, hold_receives); i++)
		done += receive_burst(device, &device->ports[i]);
	for (struct object *object = device->objects; object; object = object->next) {
		if (object->type == OBJECT_SQ && !REG(device, hold_sends))
			done += send_burst((struct wq *)object);
		if (object->type == OBJECT_CQ)
			cq_interrupt_if_armed((struct cq *)object);
	}
	pthread_mutex_unlock(&device->lock);
	REG(device, passes)++;
	return done;
}

/* Those that this process has opened. DPDK opens and closes them one at a time. */
static LIST_HEAD(, device) open_devices;

static void finish_sending(int status, void *context)
{
	struct device *device;

	(void)status, (void)context;
	LIST_FOREACH (device, &open_devices, link)
		if (device->process == getpid() && !device->is_removed)
			work(device);
}

/*
 * A card sends what was posted long before its process has finished exiting, but the thread may never run again. A
 * handler that is registered this late runs after every destructor, and so after the last frames are posted.
 */
__attribute__((destructor)) static void finish_sending_last(void)
{
	on_exit(finish_sending, NULL);
}

static void wait_for_frames(struct device *device, long nanoseconds)
{
	struct pollfd waits[MAX_PORTS];
	bool listens = nanoseconds >= QUIET_WAIT_NS && !REG(device, hold_receives);

	for (unsigned i = 0; i < device->port_count; i++)
		waits[i] = (struct pollfd){.fd = device->ports[i].fd, .events = POLLIN};
	ppoll(waits, listens ? device->port_count : 0, &(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

static int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void *run(void *argument)
{
	struct device *device = argument;
	long wait_ns = SHORTEST_WAIT_NS;
	int64_t carrier_due_ns = 0;

	prctl(PR_SET_NAME, "mlx5-device");
	prctl(PR_SET_TIMERSLACK, 1000);
	sched_setaffinity(0, sizeof(initial_cpus), &initial_cpus);
	while (!device->is_closing && !take_one(&REG(device, remove))) {
		if (now_ns() > carrier_due_ns) {
			for (unsigned i = 0; i < device->port_count; i++)
				port_check_carrier(&device->ports[i]);
			carrier_due_ns = now_ns() + CARRIER_INTERVAL_NS;
		}

		unsigned done = work(device);

		if (done)
			wait_ns = SHORTEST_WAIT_NS;
		else if (wait_ns < LONGEST_WAIT_NS)
			wait_ns += wait_ns / 4;
		if (done < BURST)
			wait_for_frames(device, wait_ns);
	}
	if (!device->is_closing) {
		device->is_removed = true;
		eventfd_write(device->context.async_fd, 1);
	}
	return NULL;
}

int get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	eventfd_t count;

	*event = (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL};
	return eventfd_read(context->async_fd, &count);
}

static int start_thread(struct device *device)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	errno = pthread_create(&device->thread, NULL, run, device);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return errno ? -1 : 0;
}

static void free_device(struct device *device)
{
	while (device->objects)
		object_destroy(device->objects);
	for (unsigned i = 0; i < device->port_count; i++)
		port_close(&device->ports[i]);
	if (device->registers)
		registers_unmap(device->registers);
	close(device->context.async_fd);
	free(device);
}

struct ibv_context *open_device(struct ibv_device *identity)
{
	struct device *device = calloc(1, sizeof(*device));
	char names[MAX_PORTS][IF_NAMESIZE];
	unsigned count = sysfs_interfaces(identity->name, names);

	if (!device)
		return NULL;
	device->identity = *identity;
	device->context = (struct ibv_context){
	        .device = &device->identity, .cmd_fd = -1, .async_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
	pthread_mutex_init(&device->lock, NULL);
	device->registers = registers_map(identity->name);

	int status = device->registers && count ? 0 : -1;

	for (unsigned i = 0; i < count && !status; i++)
		status = port_open(&device->ports[device->port_count++], names[i]);
	if (!status && !start_thread(device)) {
		device->process = getpid();
		LIST_INSERT_HEAD(&open_devices, device, link);
		return &device->context;
	}
	status = errno;
	fprintf(stderr, "software mlx5 device: cannot open %s: %m\n", identity->name);
	free_device(device);
	errno = status;
	return NULL;
}

int close_device(struct ibv_context *context)
{
	struct device *device = device_of(context);

	LIST_REMOVE(device, link);
	device->is_closing = true;
	pthread_join(device->thread, NULL);
	free_device(device);
	return 0;
}
