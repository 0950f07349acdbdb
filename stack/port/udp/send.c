/*
 * Sending: frames of one size to one peer become one datagram, which the kernel or the NIC cuts up again. They are
 * packed into one buffer, as the kernel is a third slower to gather them. Large payloads get their ICRC in that copy.
 */
#include "core/frame.h"
#include "port/udp/udp.h"

#include <assert.h>
#include <errno.h>
#include <netinet/udp.h>

/* The message that frames are being added to. */
struct batch {
	struct msghdr *message;
	const uint8_t *first; /* Its first frame. */
	uint32_t segment_size;
	const uint8_t *summed; /* The BTH of the frame that `crc_to_psn` is from, or NULL. */
	uint32_t crc_to_psn;
	uint16_t segments;
	bool is_open; /* Another segment may follow. Only the last may be shorter than the first. */
};

static size_t header_bytes(const struct udp_queue *queue)
{
	return sizeof(struct til_ethernet) + (queue->ipv4 ? sizeof(struct til_ipv4) : sizeof(struct til_ipv6)) +
	       sizeof(struct til_udp);
}

static uint8_t traffic_class_of(const struct udp_queue *queue, const uint8_t *frame)
{
	const uint8_t *ip = frame + sizeof(struct til_ethernet);

	return queue->ipv4 ? ip[1] : (uint8_t)(ip[0] << 4 | ip[1] >> 4);
}

/* In both IP versions the destination address comes just before the UDP ports. */
static bool is_same_flow(const struct udp_queue *queue, const uint8_t *frame, const uint8_t *other)
{
	size_t ports_end = header_bytes(queue) - 4;

	return traffic_class_of(queue, frame) == traffic_class_of(queue, other) &&
	       (queue->ipv4 ? !memcmp(frame + ports_end - 8, other + ports_end - 8, 8)
	                    : !memcmp(frame + ports_end - 20, other + ports_end - 20, 20));
}

static void add_control(struct msghdr *message, int level, int type, const void *value, size_t size)
{
	struct cmsghdr *control = (struct cmsghdr *)((char *)message->msg_control + message->msg_controllen);

	*control = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
	memcpy(CMSG_DATA(control), value, size);
	message->msg_controllen += CMSG_SPACE(size);
}

static struct msghdr *begin_message(struct udp_queue *queue, const uint8_t *frame, uint8_t *start)
{
	struct udp_sender *sender = queue->sender;
	struct udp_envelope *envelope = &sender->envelopes[sender->queued];
	struct msghdr *message = &sender->messages[sender->queued].msg_hdr;
	const struct til_udp *udp = (const struct til_udp *)(frame + header_bytes(queue)) - 1;
	const struct udp_source *source = &sender->sources[be16toh(udp->source_port) % TIL_MAX_LCORES];
	int traffic_class = traffic_class_of(queue, frame);
	uint8_t peer[16];

	sender->vectors[sender->queued] = (struct iovec){start, 0};
	ip_set(peer, queue->ipv4 ? AF_INET : AF_INET6, (const uint8_t *)udp - (queue->ipv4 ? 4 : 16));
	*message = (struct msghdr){
	        .msg_name = &envelope->address,
	        .msg_namelen =
	                udp_socket_address(queue->base.port, peer, be16toh(udp->destination_port), &envelope->address),
	        .msg_iov = &sender->vectors[sender->queued],
	        .msg_iovlen = 1,
	        .msg_control = envelope->control,
	};
	if (traffic_class != queue->traffic_class)
		add_control(message, queue->ipv4 ? SOL_IP : SOL_IPV6, queue->ipv4 ? IP_TOS : IPV6_TCLASS,
		            &traffic_class, sizeof(traffic_class));
	sender->fds[sender->queued++] =
	        source->port && source->port == be16toh(udp->source_port) ? source->fd : queue->base.wake_fd;
	return message;
}

/* Within a run, frames differ only from the PSN on. So the CRC up to there is kept from one to the next. */
static uint32_t crc_of_headers(struct batch *batch, const struct til_frame *frame, size_t bth_at)
{
	const uint8_t *bth = frame->data + bth_at;
	size_t ip_at = sizeof(struct til_ethernet), psn_at = bth_at + offsetof(struct til_bth, psn);

	/* The UDP length and checksum, and the BTH up to the PSN. The batch vouches for the addresses and ports. */
	if (!batch->summed || memcmp(bth - 4, batch->summed - 4, 4 + offsetof(struct til_bth, psn))) {
		batch->summed = bth;
		batch->crc_to_psn = ~til_icrc(frame->data + ip_at, psn_at - ip_at);
	}
	return til_crc32(batch->crc_to_psn, frame->data + psn_at, frame->length - psn_at);
}

/* Copy the frame from its BTH on. One with an external payload gets its ICRC here, in the frame too, for a capture. */
static void pack(struct batch *batch, const struct til_frame *frame, size_t bth_at, uint8_t *to)
{
	til_copy(to, frame->data + bth_at, frame->length - bth_at);
	if (!frame->external_length)
		return;
	to += frame->length - bth_at;

	uint32_t crc = crc_of_headers(batch, frame, bth_at);

	crc = htole32(~til_crc32_copy(crc, to, frame->external, frame->external_length));
	til_store32(frame->data + frame->length, crc);
	til_store32(to + frame->external_length, crc);
}

/* The kernel numbers the segments of a datagram from 0, and each ICRC was computed for 0. */
static void extend_batch(struct udp_queue *queue, const struct batch *batch, uint8_t *packet, uint32_t size)
{
	uint8_t *icrc = packet + size - TIL_ICRC_SIZE;
	uint32_t covered = (uint32_t)(sizeof(struct til_ipv4) + sizeof(struct til_udp) + size - TIL_ICRC_SIZE) & ~3u;

	if (batch->segments == 1)
		add_control(batch->message, SOL_UDP, UDP_SEGMENT, &(uint16_t){(uint16_t)batch->segment_size}, 2);
	if (queue->ipv4)
		til_store32(icrc, til_load32(icrc) ^
		                          htole32(ip_id_difference(&queue->sender->ids, covered, batch->segments)));
}

bool udp_send(struct port_queue *base, unsigned link, const struct til_frame *frames, unsigned n)
{
	struct udp_queue *queue = (struct udp_queue *)base;
	struct udp_sender *sender = queue->sender;
	size_t headers = header_bytes(queue);
	uint8_t *packet = sender->packed + UDP_PACKED_OFFSET;
	struct batch batch = {0};

	(void)link;
	assert(sender->sent == sender->queued && n <= UDP_BURST);
	sender->sent = sender->queued = 0;
	for (const struct til_frame *frame = frames; frame < frames + n; frame++) {
		uint32_t size = (uint32_t)(til_frame_wire_length(frame) - headers);

		if (til_unlikely(frame->length < headers + TIL_ICRC_SIZE)) {
			til_counter_add(&base->tx_dropped, 1);
			continue;
		}
		if (!batch.is_open || size > batch.segment_size ||
		    batch.message->msg_iov->iov_len + size > UDP_DATAGRAM_MAX ||
		    !is_same_flow(queue, frame->data, batch.first))
			batch = (struct batch){begin_message(queue, frame->data, packet), frame->data, size};
		pack(&batch, frame, headers, packet);
		if (batch.segments)
			extend_batch(queue, &batch, packet, size);
		batch.message->msg_iov->iov_len += size;
		sender->segment_counts[sender->queued - 1] = ++batch.segments;
		batch.is_open = size == batch.segment_size && sender->segments && !(frame->owner & TIL_OWNER_UNBATCHED);
		packet += size;
	}
	if (batch.segments > 1)
		sender->burst = UDP_DATAGRAM_MAX / batch.segment_size;
	sender->is_streaming = n >= sender->burst;
	return udp_flush(base);
}

/* The message is lost, as it could be on the wire, and the stack will send its packets again. */
static void drop_message(struct udp_queue *queue, int error)
{
	struct udp_sender *sender = queue->sender;
	unsigned segments = sender->segment_counts[sender->sent];
	const struct msghdr *message = &sender->messages[sender->sent++].msg_hdr;

	til_counter_add(&queue->base.tx_dropped, segments);
	if (error == EPERM)
		ip_from_socket_address(message->msg_name, &sender->refused);
	if (error == EIO && segments > 1 && sender->segments) {
		sender->segments = false;
		til_log(TIL_LOG_WARNING,
		        "%s cannot segment UDP datagrams, so each packet takes a system call, which is much slower; "
		        "try `ethtool -K %s tx on`",
		        queue->base.port->name, queue->base.port->name);
	}
}

/* As sendmmsg(). A lone small packet is a request or its answer, for which the plainest call is the quickest. */
static int send_messages(int fd, struct mmsghdr *messages, unsigned count)
{
	const struct msghdr *first = &messages->msg_hdr;

	if (count > 1 || first->msg_controllen)
		return sendmmsg(fd, messages, count, 0);
	return sendto(fd, first->msg_iov->iov_base, first->msg_iov->iov_len, 0, first->msg_name, first->msg_namelen) < 0
	               ? -1
	               : 1;
}

bool udp_flush(struct port_queue *base)
{
	struct udp_queue *queue = (struct udp_queue *)base;
	struct udp_sender *sender = queue->sender;

	for (bool is_retry = false; sender->sent != sender->queued;) {
		int fd = sender->fds[sender->sent];
		unsigned count = 1;

		while (sender->sent + count < sender->queued && sender->fds[sender->sent + count] == fd)
			count++;

		int sent = send_messages(fd, sender->messages + sender->sent, count);

		if (sent < 0 && errno == EAGAIN)
			return true;
		/* An ICMP error about an earlier packet, perhaps to another peer, fails one call. So try twice. */
		is_retry = sent < 0 && !is_retry && errno != EPERM && errno != ENOBUFS;
		if (sent > 0)
			sender->sent += (unsigned)sent;
		else if (!is_retry)
			drop_message(queue, errno);
	}
	return false;
}

unsigned udp_claim(struct port_queue *base, unsigned link, struct til_frame *frames, unsigned n)
{
	struct udp_sender *sender = ((struct udp_queue *)base)->sender;

	(void)link;
	if (sender->sent != sender->queued)
		return 0;
	/* A few frames over would cost as much to send as a full datagram. */
	n = (unsigned)til_min(n, sender->burst);
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = sender->slots[i] + PORT_FRAME_OFFSET};
	return n;
}

void udp_detach(struct port_queue *base, unsigned link, char why[TIL_ERROR_MAX])
{
	struct udp_queue *queue = (struct udp_queue *)base;

	(void)link, (void)why;
	while (queue->sender->sent != queue->sender->queued)
		drop_message(queue, ENETDOWN);
}
