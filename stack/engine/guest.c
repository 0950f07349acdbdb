#include "engine/guest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <tillite/base.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;
static int *owned;
static size_t owned_count, owned_capacity;

static void lock_before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void release(void)
{
	pthread_mutex_unlock(&lock);
}

static void close_in_child(void)
{
	while (owned_count)
		close(owned[--owned_count]);
	release();
}

static void install_fork_handlers(void)
{
	pthread_atfork(lock_before_fork, release, close_in_child);
}

void guest_watch_forks(void)
{
	pthread_once(&fork_handlers, install_fork_handlers);
}

static void hold(void)
{
	guest_watch_forks();
	pthread_mutex_lock(&lock);
}

static int own_and_release(int fd)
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
	release();
	errno = error;
	return fd;
}

static void forget(int fd)
{
	for (size_t i = 0; i < owned_count; i++)
		if (owned[i] == fd)
			owned[i] = owned[--owned_count];
}

int guest_socket(int family, int type, int protocol)
{
	hold();
	return own_and_release(socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol));
}

int guest_accept(int listener)
{
	hold();
	return own_and_release(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

int guest_adopt(int fd)
{
	if (fd < 0)
		return fd;
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	hold();
	return own_and_release(fd);
}

void guest_disown(int fd)
{
	hold();
	forget(fd);
	release();
}

void guest_close(int *fd)
{
	if (*fd < 0)
		return;
	hold();
	forget(*fd);
	close(*fd);
	release();
	*fd = -1;
}

int guest_memory_create(const char *name, size_t size)
{
	struct rlimit limit;

	/* Passing this limit would raise SIGXFSZ. */
	if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
		return til_fail(-ENOMEM,
		                "shared memory needs %zu KiB, but files are limited to %zu KiB; raise ulimit -f",
		                size >> 10, (size_t)limit.rlim_cur >> 10);

	int fd = guest_adopt(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	if (fd < 0 || ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)) {
		int error = errno;

		guest_close(&fd);
		return til_fail(-error, "cannot make %zu KiB of shared memory: %s", size >> 10, strerror(error));
	}
	return fd;
}

void *guest_memory_map(int fd, size_t size)
{
	struct stat status;

	if (fstat(fd, &status) || (size_t)status.st_size != size) {
		til_fail(-EPROTO, "the peer's shared memory does not have the agreed %zu bytes", size);
		return NULL;
	}

	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);

	if (memory != MAP_FAILED)
		return memory;
	til_blame_address_space(
	        til_fail(-ENOMEM, "cannot map %zu KiB of shared memory: %s", size >> 10, strerror(errno)), size);
	return NULL;
}
