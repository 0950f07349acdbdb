/* Completion queues: ownership, compression and interrupts. */
#include "device.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The words of a CQ's doorbell record. */
enum {
	CONSUMED,
	ARM_REQUEST
};

enum {
	INDEX_MASK = 0xffffff,
	FORMAT_COMPRESSED = 3 << 2,
	MINIS_PER_ENTRY = 8
};

/* Left in the arm word once it has been read, as a card sees each doorbell but this device sees only memory. */
#define NO_ARM_REQUEST UINT32_MAX

struct mini_cqe {
	uint32_t hash;
	uint32_t length;
};

static struct mlx5_cqe64 *entry(const struct cq *cq, uint32_t index)
{
	return (struct mlx5_cqe64 *)cq->ring.entries + (index & (cq->ring.size - 1));
}

/* The last byte hands the entry over. Its low bit flips on each lap. */
static void publish(struct cq *cq, const struct mlx5_cqe64 *cqe, unsigned entries)
{
	struct mlx5_cqe64 *to = entry(cq, cq->produced);

	memcpy(to, cqe, offsetof(struct mlx5_cqe64, op_own));
	__atomic_store_n(&to->op_own, cqe->op_own | !!(cq->produced & cq->ring.size), __ATOMIC_RELEASE);
	cq->produced += entries;
}

/* How many completions can share one title: receives that differ only in length, up to the end of the ring. */
static unsigned session_length(const struct cq *cq, const struct mlx5_cqe64 *cqes, unsigned count)
{
	unsigned to_end = cq->ring.size - (cq->produced & (cq->ring.size - 1)), length = 1;

	if (!cq->compresses || cqes->op_own >> 4 != MLX5_CQE_RESP_SEND)
		return 1;
	while (length < count && length < to_end && cqes[length].op_own == cqes->op_own &&
	       cqes[length].l4_hdr_type_etc == cqes->l4_hdr_type_etc && cqes[length].vlan_info == cqes->vlan_info)
		length++;
	return length;
}

/* A session takes an entry for each frame. The first is the title; the second, and every eighth, hold eight lengths. */
static void publish_session(struct cq *cq, const struct mlx5_cqe64 *cqes, unsigned count)
{
	struct mlx5_cqe64 title = *cqes;

	for (unsigned first = 0; first < count; first += MINIS_PER_ENTRY) {
		struct mini_cqe minis[MINIS_PER_ENTRY] = {0};

		for (unsigned i = 0; i < MINIS_PER_ENTRY && first + i < count; i++)
			minis[i].length = cqes[first + i].byte_cnt;
		memcpy(entry(cq, cq->produced + (first ? first : 1)), minis, sizeof(minis));
	}
	title.byte_cnt = htobe32(count);
	title.op_own |= FORMAT_COMPRESSED;
	publish(cq, &title, count);
	REG(cq->object.device, rx_compressed) += count;
}

void cq_complete(struct cq *cq, const struct mlx5_cqe64 *cqes, unsigned count)
{
	if (!cq || !count)
		return;
	if (((cq->produced + count - be32toh(cq->ring.doorbell_record[CONSUMED])) & INDEX_MASK) > cq->ring.size) {
		report_violation(cq->object.device, "completion queue %u has overflowed", cq->object.number);
		return;
	}
	for (unsigned done = 0, length; done < count; done += length) {
		length = session_length(cq, cqes + done, count - done);
		if (length > 1)
			publish_session(cq, cqes + done, length);
		else
			publish(cq, cqes + done, 1);
	}
}

struct mlx5_cqe64 cq_error(const struct wq *wq, uint8_t opcode, uint8_t syndrome)
{
	union {
		struct mlx5_err_cqe error;
		struct mlx5_cqe64 plain;
	} cqe = {.error = {.syndrome = syndrome,
	                   .s_wqe_opcode_qpn = htobe32(wq->object.number),
	                   .wqe_counter = htobe16(wq->consumed),
	                   .op_own = (uint8_t)(opcode << 4)}};

	REG(wq->object.device, error_completions)++;
	return cqe.plain;
}

/* A request carries the number of events that the driver has read, modulo 4. One made before the latest is void. */
void cq_interrupt_if_armed(struct cq *cq)
{
	if (cq->event_fd < 0)
		return;

	uint32_t request = be32toh(atomic_exchange(&cq->ring.doorbell_record[ARM_REQUEST], NO_ARM_REQUEST));

	if (request != NO_ARM_REQUEST && (request >> 28 & 3) == (cq->events & 3)) {
		cq->armed = true;
		cq->armed_at = request & INDEX_MASK;
	}
	if (cq->armed && cq->armed_at != (cq->produced & INDEX_MASK)) {
		cq->armed = false;
		cq->events++;
		REG(cq->object.device, interrupts)++;
		eventfd_write(cq->event_fd, 1);
	}
}

struct event_channel *create_event_channel(struct ibv_context *context, int flags)
{
	struct event_channel *channel = malloc(sizeof(*channel));

	(void)flags;
	if (channel)
		*channel = (struct event_channel){.public.fd = eventfd(0, EFD_CLOEXEC), .device = device_of(context)};
	return channel;
}

void destroy_event_channel(struct event_channel *channel)
{
	pthread_mutex_lock(&channel->device->lock);
	for (struct object *object = channel->device->objects; object; object = object->next)
		if (object->type == OBJECT_CQ && ((struct cq *)object)->event_fd == channel->public.fd)
			((struct cq *)object)->event_fd = -1;
	pthread_mutex_unlock(&channel->device->lock);
	close(channel->public.fd);
	free(channel);
}

int subscribe_to_cq(struct event_channel *channel, struct cq *cq, uint16_t size, uint16_t events[], uint64_t cookie)
{
	(void)size, (void)events;
	pthread_mutex_lock(&channel->device->lock);
	channel->cookie = cookie;
	cq->event_fd = channel->public.fd;
	cq->ring.doorbell_record[ARM_REQUEST] = NO_ARM_REQUEST;
	pthread_mutex_unlock(&channel->device->lock);
	return 0;
}

ssize_t get_cq_event(struct event_channel *channel, struct mlx5dv_devx_async_event_hdr *event, size_t size)
{
	eventfd_t count;

	(void)size;
	event->cookie = channel->cookie;
	return eventfd_read(channel->public.fd, &count) ? -1 : (ssize_t)sizeof(*event);
}
