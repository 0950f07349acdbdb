/*
 * Event channels. The descriptor is a semaphore that counts the queued events, so reading it waits, fails with EAGAIN,
 * is interrupted and is cancelled as the kernel's channel would be.
 */
#include "rdmacm.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
	CLOSED_CHANNELS_KEPT = 16
};

struct cma_channel {
	struct rdma_event_channel channel;
	bool is_closed;
	TAILQ_HEAD(, cma_event) events;
};

pthread_mutex_t cma_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct cma_channel *channel = cma_device() ? calloc(1, sizeof(*channel)) : NULL;

	if (!channel)
		return NULL;
	TAILQ_INIT(&channel->events);
	channel->channel.fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
	if (channel->channel.fd >= 0)
		return &channel->channel;
	free(channel);
	return NULL;
}

/* Programs such as rping close a channel while a thread still reads it in a loop, so its memory is freed late. */
void rdma_destroy_event_channel(struct rdma_event_channel *public)
{
	static struct cma_channel *closed[CLOSED_CHANNELS_KEPT];
	static unsigned next;
	struct cma_channel *channel = (struct cma_channel *)public;
	int fd = public->fd;

	pthread_mutex_lock(&cma_mutex);
	channel->is_closed = true;
	public->fd = -1;
	free(closed[next]);
	closed[next] = channel;
	next = (next + 1) % CLOSED_CHANNELS_KEPT;
	pthread_mutex_unlock(&cma_mutex);
	close(fd);
}

/* A request stays on its listener's channel until the program has been given it. */
static struct cma_channel *channel_of(const struct cma_id *id)
{
	return (struct cma_channel *)(id->listener ? id->listener->id.channel : id->id.channel);
}

/* These two run under locks, so they avoid the C library's wrappers, in which a thread can be cancelled. */
static void enqueue(struct cma_channel *channel, struct cma_event *event)
{
	TAILQ_INSERT_TAIL(&channel->events, event, in_channel);
	syscall(SYS_write, channel->channel.fd, &(eventfd_t){1}, sizeof(eventfd_t));
}

/* If a reader has the event's count already, or the kernel lacks RWF_NOWAIT, some reader finds no event and reads on.
 */
static void withdraw(struct cma_channel *channel, struct cma_event *event)
{
	struct iovec count = {&(eventfd_t){0}, sizeof(eventfd_t)};

	TAILQ_REMOVE(&channel->events, event, in_channel);
	syscall(SYS_preadv2, channel->channel.fd, &count, 1, -1L, -1L, RWF_NOWAIT);
}

int cma_post(const struct rdma_cm_event *given)
{
	struct cma_event *event = malloc(sizeof(*event));
	struct rdma_conn_param *parameters = event ? &event->event.param.conn : NULL;

	if (!event)
		return -1;
	event->event = *given;
	if (parameters->private_data_len)
		parameters->private_data =
		        memcpy(event->private_data, parameters->private_data, parameters->private_data_len);
	pthread_mutex_lock(&cma_mutex);

	struct cma_channel *channel = channel_of(cma_id_of(given->id));

	if (channel->is_closed)
		free(event);
	else
		enqueue(channel, event);
	pthread_mutex_unlock(&cma_mutex);
	return 0;
}

/* Have the events of @id and of its requests, queued or to come, go to @to. Call it with cma_mutex. */
static void move_events(struct cma_id *id, struct rdma_event_channel *to)
{
	struct cma_channel *from = channel_of(id);

	for (struct cma_event *event = TAILQ_FIRST(&from->events), *next; event && &from->channel != to; event = next) {
		struct cma_id *subject = cma_id_of(event->event.id);

		next = TAILQ_NEXT(event, in_channel);
		if (subject != id && subject->listener != id)
			continue;
		withdraw(from, event);
		enqueue((struct cma_channel *)to, event);
	}
	id->id.channel = to;
	id->listener = NULL;
}

struct cma_id *cma_withdraw_events(struct cma_id *id)
{
	struct cma_id *request = NULL;

	pthread_mutex_lock(&cma_mutex);

	struct cma_channel *channel = channel_of(id);

	for (struct cma_event *event = channel ? TAILQ_FIRST(&channel->events) : NULL, *next; event && !request;
	     event = next) {
		next = TAILQ_NEXT(event, in_channel);
		if (event->event.listen_id == &id->id)
			request = cma_id_of(event->event.id);
		else if (event->event.id != &id->id)
			continue;
		withdraw(channel, event);
		free(event);
	}
	pthread_mutex_unlock(&cma_mutex);
	return request;
}

/* A request's event counts against its listener. */
static struct cma_id *holder_of(const struct rdma_cm_event *event)
{
	return cma_id_of(event->listen_id ? event->listen_id : event->id);
}

/* Returns NULL if another thread has withdrawn the event that was counted. */
static struct rdma_cm_event *take_event(struct cma_channel *channel)
{
	pthread_mutex_lock(&cma_mutex);

	struct cma_event *event = TAILQ_FIRST(&channel->events);

	if (event) {
		TAILQ_REMOVE(&channel->events, event, in_channel);
		holder_of(&event->event)->unacknowledged++;
	}
	if (event && event->event.listen_id) {
		event->event.id->context = event->event.listen_id->context;
		move_events(cma_id_of(event->event.id), &channel->channel);
	}
	pthread_mutex_unlock(&cma_mutex);
	return event ? &event->event : NULL;
}

/* The request of a synchronous listener is synchronous too. Returns false if it had to be refused instead. */
static bool adopt_request(struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id;

	if (!cma_id_of(event->listen_id)->is_synchronous || !rdma_migrate_id(id, NULL))
		return true;
	rdma_ack_cm_event(event);
	rdma_destroy_id(id);
	return false;
}

int rdma_get_cm_event(struct rdma_event_channel *public, struct rdma_cm_event **event)
{
	struct cma_channel *channel = (struct cma_channel *)public;

	if (!event)
		return cma_result(EINVAL);
	do {
		/* On a channel that has just been closed, do as a call that began a moment earlier would. */
		if (eventfd_read(public->fd, &(eventfd_t){0}))
			return errno == EBADF && channel->is_closed ? pause() : -1;
		*event = take_event(channel);
	} while (!*event || ((*event)->listen_id && !adopt_request(*event)));
	cma_act_on(*event);
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return cma_result(EINVAL);
	pthread_mutex_lock(&cma_mutex);
	holder_of(event)->unacknowledged--;
	pthread_cond_broadcast(&acknowledged);
	pthread_mutex_unlock(&cma_mutex);
	free(event);
	return 0;
}

static void unlock(void *mutex)
{
	pthread_mutex_unlock(mutex);
}

void cma_await_acknowledgements(struct cma_id *id)
{
	pthread_mutex_lock(&cma_mutex);
	pthread_cleanup_push(unlock, &cma_mutex);
	while (id->unacknowledged)
		pthread_cond_wait(&acknowledged, &cma_mutex);
	pthread_cleanup_pop(true);
}

static void release_own_event(struct cma_id *id)
{
	if (id->id.event)
		rdma_ack_cm_event(id->id.event);
	id->id.event = NULL;
}

int cma_complete(struct cma_id *id)
{
	if (!id->is_synchronous)
		return 0;
	release_own_event(id);
	if (rdma_get_cm_event(id->id.channel, &id->id.event))
		return -1;
	return cma_result(id->id.event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : id->id.event->status);
}

void cma_leave_channel(struct cma_id *id)
{
	release_own_event(id);
	if (id->is_synchronous)
		rdma_destroy_event_channel(id->id.channel);
}

int rdma_migrate_id(struct rdma_cm_id *public, struct rdma_event_channel *given)
{
	struct cma_id *id = cma_id_of(public);
	struct rdma_event_channel *old = public->channel;

	if (id->is_synchronous && !given)
		return cma_result(EINVAL);

	struct rdma_event_channel *channel = given ? given : rdma_create_event_channel();

	if (!channel)
		return -1;
	pthread_mutex_lock(&cma_mutex);
	move_events(id, channel);
	pthread_mutex_unlock(&cma_mutex);
	release_own_event(id);
	if (id->is_synchronous)
		rdma_destroy_event_channel(old);
	id->is_synchronous = !given;
	cma_await_acknowledgements(id);
	return 0;
}
