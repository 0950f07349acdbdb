#include "host/shared_memory.h"
#include "host/descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <tillite/base.h>
#include <unistd.h>

int shared_memory_create(const char *name, size_t size)
{
	struct rlimit limit;

	/* Exceeding this limit would raise SIGXFSZ. */
	if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
		return til_fail(-ENOMEM,
		                "shared memory needs %zu KiB, but files are limited to %zu KiB; raise ulimit -f",
		                size >> 10, (size_t)limit.rlim_cur >> 10);

	int fd = close_on_fork(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	if (fd < 0 || ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)) {
		int error = errno;

		fd_close(&fd);
		return til_fail(-error, "cannot make %zu KiB of shared memory: %s", size >> 10, strerror(error));
	}
	return fd;
}

void *shared_memory_map(int fd, size_t size)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat status;

	/* Were the peer able to shrink the file, touching the lost part would raise SIGBUS. */
	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) || (size_t)status.st_size != size) {
		til_fail(-EPROTO, "the peer's shared memory is not sealed at the agreed %zu bytes", size);
		return NULL;
	}

	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);

	if (memory != MAP_FAILED)
		return memory;
	til_blame_address_space(
	        til_fail(-ENOMEM, "cannot map %zu KiB of shared memory: %s", size >> 10, strerror(errno)), size);
	return NULL;
}
