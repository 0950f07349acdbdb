#include "registers.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define FILE_SIZE (REGISTER_COUNT * sizeof(struct device_register))

struct device_register *registers_map(const char *root, const char *device_name)
{
	static const char *const names[] = {
#define X(name) #name,
	        REGISTERS(X)
#undef X
	};
	struct device_register *registers = MAP_FAILED;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/registers/%d-%s", root, getpid(), device_name);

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
