#include "registers.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FILE_SIZE (REGISTER_COUNT * sizeof(struct device_register))

struct device_register *registers_map(const char *device_name)
{
	static const char *const names[] = {
#define X(name) #name,
	        REGISTERS(X)
#undef X
	};
	struct device_register *registers = MAP_FAILED;
	const char *folder = getenv("MLX5_DEVICE_REGISTERS");
	char path[PATH_MAX];

	if (!folder) {
		errno = EINVAL;
		return NULL;
	}
	snprintf(path, sizeof(path), "%s/%d-%s", folder, getpid(), device_name);

	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);

	if (fd < 0)
		return NULL;
	if (ftruncate(fd, FILE_SIZE) == 0)
		registers = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (registers == MAP_FAILED)
		return NULL;
	for (unsigned i = 0; i < REGISTER_COUNT; i++)
		snprintf(registers[i].name, sizeof(registers[i].name), "%s", names[i]);
	return registers;
}

void registers_unmap(struct device_register *registers)
{
	munmap(registers, FILE_SIZE);
}
