/* A queue of events behind a descriptor that is readable exactly while one waits. */
#ifndef TILLITE_IBVERBS_EVENTS_H
#define TILLITE_IBVERBS_EVENTS_H

#include <pthread.h>
#include <sys/queue.h>

/* Embedded in its owner, and zero at first, so that raising it cannot fail. It may be raised many times. */
struct til_ibv_event {
	TAILQ_ENTRY(til_ibv_event) link;
	unsigned waiting;
	unsigned delivered;
	void *object; /* This and @type are for the owner to set. */
	int type;
};

/* It has a lock of its own, which may be taken with the endpoint's held. */
struct til_ibv_events {
	int fd; /* A semaphore eventfd. */
	pthread_mutex_t lock;
	TAILQ_HEAD(, til_ibv_event) queue;
};

/* Returns 0 or an errno. */
int til_ibv_events_open(struct til_ibv_events *events);
void til_ibv_events_close(struct til_ibv_events *events);
void til_ibv_events_raise(struct til_ibv_events *events, struct til_ibv_event *event);
/* Take the oldest. It blocks, is cancelled and fails (NULL, with errno set) as a read() of the descriptor does. */
struct til_ibv_event *til_ibv_events_take(struct til_ibv_events *events);
/* Remove @event if it is waiting. Returns how often it was ever delivered. */
unsigned til_ibv_events_withdraw(struct til_ibv_events *events, struct til_ibv_event *event);

#endif
