/* Segments are memfds, which a peer opens through the owner's folder in /proc. */
#include "base/relaxed.h"
#include "engine/engine.h"
#include "host/descriptors.h"
#include "host/shared_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <tillite/segment.h>
#include <unistd.h>

#define NAME_FORMAT "tillite-segment-%016" PRIx64

struct til_segment {
	struct til_lcore *lcore; /* This process's. */
	void *memory;
	size_t bytes;
	int fd;                     /* Only while this process offers it. */
	struct doorbell *doorbells; /* The owner's, if that is another process. */
	uint16_t doorbell_count;
	uint16_t owners_lcore;
};

static uint64_t identify_peers(const struct til_engine *engine)
{
	struct stat pids = {0};

	stat("/proc/self/ns/pid", &pids);
	return (engine->endpoint.host_id + ((uint64_t)pids.st_ino << 32 | geteuid()) * UINT64_C(0x9e3779b97f4a7c15)) |
	       1;
}

static int allocate(struct til_lcore *lcore, size_t bytes, struct til_segment **segment)
{
	*segment = malloc(sizeof(**segment));
	if (!*segment)
		return til_fail(-ENOMEM, "out of memory");
	**segment = (struct til_segment){.lcore = lcore, .bytes = bytes, .fd = -1};
	return 0;
}

static int close_if_failed(struct til_segment **segment, int status)
{
	if (status) {
		til_segment_close(*segment);
		*segment = NULL;
	}
	return status;
}

static int make_memory(struct til_segment *segment, uint64_t *random_name)
{
	char name[64];

	if (getrandom(random_name, sizeof(*random_name), 0) != sizeof(*random_name))
		return til_fail(-errno, "cannot draw random numbers from the kernel: %s", strerror(errno));
	snprintf(name, sizeof(name), NAME_FORMAT, *random_name);
	segment->fd = shared_memory_create(name, segment->bytes);
	if (segment->fd < 0)
		return segment->fd;
	segment->memory = shared_memory_map(segment->fd, segment->bytes);
	return segment->memory ? 0 : -ENOMEM;
}

int til_segment_create(struct til_lcore *lcore, size_t bytes, struct til_segment_offer *offer,
                       struct til_segment **segment)
{
	const struct til_engine *engine = lcore->engine;
	uint64_t name;
	int status = allocate(lcore, bytes, segment);

	if (!status)
		status = make_memory(*segment, &name);
	if (!status)
		*offer = (struct til_segment_offer){
		        .host = identify_peers(engine),
		        .name = name,
		        .pid = getpid(),
		        .memory = (*segment)->fd,
		        .doorbells = engine->port_config.doorbells_fd,
		        .lcore = lcore->index,
		        .lcore_count = (uint16_t)engine->lcore_count,
		};
	return close_if_failed(segment, status);
}

/* The process id may have passed to another program, so a descriptor is opened only if it is a memfd of that @name. */
static void *map_descriptor(int folder, int descriptor, const char *name, size_t bytes)
{
	char entry[16], expected[96], found[96] = "";
	void *memory;
	int fd = -1;

	snprintf(entry, sizeof(entry), "%d", descriptor);
	snprintf(expected, sizeof(expected), "/memfd:%s (deleted)", name);
	errno = ENOENT;
	if (readlinkat(folder, entry, found, sizeof(found) - 1) > 0 && !strcmp(found, expected))
		fd = openat(folder, entry, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
	if (fd < 0) {
		til_fail(-EACCES, "cannot open the shared memory of a process on this host: %s", strerror(errno));
		return NULL;
	}
	memory = shared_memory_map(fd, bytes);
	close(fd);
	return memory;
}

static int map_offer(struct til_segment *segment, const struct til_segment_offer *offer)
{
	char path[32], name[64];
	int folder;

	if (offer->lcore >= offer->lcore_count)
		return til_fail(-EINVAL, "an offer of shared memory is malformed");
	snprintf(path, sizeof(path), "/proc/%d/fd", (int)offer->pid);
	folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (folder < 0)
		return til_fail(-EACCES, "cannot open %s: %s", path, strerror(errno));
	snprintf(name, sizeof(name), NAME_FORMAT, offer->name);
	segment->doorbell_count = offer->lcore_count;
	segment->owners_lcore = offer->lcore;
	segment->memory = map_descriptor(folder, offer->memory, name, segment->bytes);
	if (segment->memory)
		segment->doorbells = map_descriptor(folder, offer->doorbells, DOORBELLS_NAME,
		                                    offer->lcore_count * sizeof(struct doorbell));
	close(folder);
	return segment->doorbells ? 0 : -EACCES;
}

int til_segment_open(struct til_lcore *lcore, const struct til_segment_offer *offer, size_t bytes,
                     struct til_segment **segment)
{
	int status = allocate(lcore, bytes, segment);

	return status ? status : close_if_failed(segment, map_offer(*segment, offer));
}

void til_segment_withdraw(struct til_segment *segment)
{
	fd_close(&segment->fd);
}

void *til_segment_memory(const struct til_segment *segment)
{
	return segment->memory;
}

void til_segment_wake_owner(struct til_segment *segment)
{
	struct doorbell *doorbell = &segment->doorbells[segment->owners_lcore];

	doorbell_ring(doorbell);
	/* As after a frame on a local link: the idle policy does not spin on the core that this peer needs. */
	POKE(segment->lcore->idle.local_queue->peer_cpu, PEEK(doorbell->cpu));
}

void til_segment_close(struct til_segment *segment)
{
	if (!segment)
		return;
	til_segment_withdraw(segment);
	if (segment->memory)
		munmap(segment->memory, segment->bytes);
	if (segment->doorbells)
		munmap(segment->doorbells, segment->doorbell_count * sizeof(struct doorbell));
	free(segment);
}
