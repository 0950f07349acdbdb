#include "host/descriptors.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;
static int *owned;
static size_t owned_count, owned_capacity;

static void lock_before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void unlock_list(void)
{
	pthread_mutex_unlock(&lock);
}

static void close_in_child(void)
{
	while (owned_count)
		close(owned[--owned_count]);
	unlock_list();
}

static void install_fork_handlers(void)
{
	pthread_atfork(lock_before_fork, unlock_list, close_in_child);
}

/* The lock is held from opening a descriptor to listing it, so that no fork comes in between. */
static void lock_list(void)
{
	pthread_once(&fork_handlers, install_fork_handlers);
	pthread_mutex_lock(&lock);
}

static int add_and_unlock(int fd)
{
	int error = errno;

	if (fd >= 0 && owned_count == owned_capacity) {
		int *grown = realloc(owned, (2 * owned_capacity + 64) * sizeof(*owned));

		if (grown) {
			owned = grown;
			owned_capacity = 2 * owned_capacity + 64;
		}
	}
	if (fd >= 0 && owned_count < owned_capacity)
		owned[owned_count++] = fd;
	unlock_list();
	errno = error;
	return fd;
}

int fd_socket(int family, int type, int protocol)
{
	lock_list();
	return add_and_unlock(socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol));
}

int fd_accept(int listener)
{
	lock_list();
	return add_and_unlock(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

int close_on_fork(int fd)
{
	lock_list();
	return add_and_unlock(fd);
}

void fd_close(int *fd)
{
	if (*fd < 0)
		return;
	lock_list();
	for (size_t i = 0; i < owned_count; i++)
		if (owned[i] == *fd)
			owned[i] = owned[--owned_count];
	close(*fd);
	unlock_list();
	*fd = -1;
}
