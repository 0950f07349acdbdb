#include "events.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

int til_ibv_events_open(struct til_ibv_events *events)
{
	events->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
	if (events->fd < 0)
		return errno;
	pthread_mutex_init(&events->lock, NULL);
	TAILQ_INIT(&events->queue);
	return 0;
}

void til_ibv_events_close(struct til_ibv_events *events)
{
	close(events->fd);
	pthread_mutex_destroy(&events->lock);
}

void til_ibv_events_raise(struct til_ibv_events *events, struct til_ibv_event *event)
{
	pthread_mutex_lock(&events->lock);
	if (!event->waiting++)
		TAILQ_INSERT_TAIL(&events->queue, event, link);
	pthread_mutex_unlock(&events->lock);
	eventfd_write(events->fd, 1);
}

struct til_ibv_event *til_ibv_events_take(struct til_ibv_events *events)
{
	struct til_ibv_event *event = NULL;
	eventfd_t token;

	/* The queue is empty after a read only if the event was withdrawn in between. */
	while (!event && read(events->fd, &token, sizeof(token)) == sizeof(token)) {
		pthread_mutex_lock(&events->lock);
		event = TAILQ_FIRST(&events->queue);
		if (event) {
			event->delivered++;
			TAILQ_REMOVE(&events->queue, event, link);
			if (--event->waiting)
				TAILQ_INSERT_TAIL(&events->queue, event, link);
		}
		pthread_mutex_unlock(&events->lock);
	}
	return event;
}

unsigned til_ibv_events_withdraw(struct til_ibv_events *events, struct til_ibv_event *event)
{
	eventfd_t token;
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&events->lock);
	if (event->waiting)
		TAILQ_REMOVE(&events->queue, event, link);
	/* The descriptor may be blocking, and a reader may have taken the token already. */
	for (; event->waiting; event->waiting--)
		preadv2(events->fd, &(struct iovec){&token, sizeof(token)}, 1, -1, RWF_NOWAIT);
	unsigned delivered = event->delivered;

	pthread_mutex_unlock(&events->lock);
	pthread_setcancelstate(cancel_state, NULL);
	return delivered;
}
