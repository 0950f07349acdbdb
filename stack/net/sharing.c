#include "net/sharing.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>

#define HELLO_INTERVAL_NS (250 * NET_MS)
#define LATE_HELLO_INTERVAL_NS (5 * NET_S)

enum {
	HELLO_MAGIC = 0x74696c68, /* "tilh" */
	HELLO_VERSION = 1,
	METHOD_SEND = 3,
	DESTINATIONS = 1024,
	/* After so many unanswered hellos, a destination is taken for another stack's. */
	MOST_UNANSWERED_HELLOS = 8,
};

/* What is known of a peer's queue pair. They are cached by a hash, and a collision only forgets one. */
struct til_destination {
	uint8_t ip[16];
	uint32_t qp_num;
	uint16_t udp_port; /* 0 until it is known. */
	bool unbatched;
	uint8_t hellos;
	uint64_t hello_due_ns;
};

static bool means_this_host(const uint8_t ip[16])
{
	return !ip_is_set(ip) ||
	       (ip_family(ip) == AF_INET ? ip[12] == IN_LOOPBACKNET : !memcmp(ip, &in6addr_loopback, 16));
}

static struct til_destination *place_of(const struct til_stack *stack, const uint8_t ip[16], uint32_t qp_num)
{
	uint64_t key = (uint64_t)til_load32(ip + 12) << 24 ^ qp_num;

	return &stack->destinations[(key * UINT64_C(0x9e3779b97f4a7c15) >> 40) % DESTINATIONS];
}

static struct til_destination *find(const struct til_stack *stack, const uint8_t ip[16], uint32_t qp_num)
{
	struct til_destination *place = place_of(stack, ip, qp_num);

	return place->qp_num == qp_num && !memcmp(place->ip, ip, sizeof(place->ip)) ? place : NULL;
}

static struct til_destination *find_or_add(struct til_stack *stack, const uint8_t ip[16], uint32_t qp_num)
{
	struct til_destination *place = place_of(stack, ip, qp_num);

	if (!find(stack, ip, qp_num)) {
		*place = (struct til_destination){.qp_num = qp_num};
		memcpy(place->ip, ip, sizeof(place->ip));
	}
	return place;
}

int til_sharing_create(struct til_stack *stack)
{
	if (stack->options.sharing && !(stack->destinations = calloc(DESTINATIONS, sizeof(*stack->destinations))))
		return til_fail(-ENOMEM, "no memory for a stack");
	return 0;
}

struct til_address til_sharing_locate(const struct til_stack *stack, const struct til_address *gid, uint32_t qp_num)
{
	struct til_address peer = means_this_host(gid->ip) ? stack->options.address : *gid;
	const struct til_destination *known = find(stack, peer.ip, qp_num);

	if (known && known->udp_port)
		peer.udp_port = known->udp_port;
	else
		peer.udp_port = til_shares_address(stack, &peer) ? til_slot_port(qp_num) : TIL_ROCE_UDP_PORT;
	return peer;
}

void til_sharing_request_link(struct til_stack *stack, const struct til_address *peer)
{
	if (til_is_slot_port(peer->udp_port))
		stack->options.sharing->request_link(stack->options.sharing_context, peer);
}

void til_hello_send(struct til_stack *stack, const struct til_address *to, uint32_t sender_qp_num,
                    uint32_t receiver_qp_num, unsigned flags)
{
	struct til_hello hello = {
	        .base_version = HELLO_VERSION,
	        .management_class = TIL_HELLO_CLASS,
	        .class_version = HELLO_VERSION,
	        .method = METHOD_SEND,
	        .magic = htobe32(HELLO_MAGIC),
	        .sender_qp_num = htobe32(sender_qp_num),
	        .receiver_qp_num = htobe32(receiver_qp_num),
	        .udp_port = htobe16(stack->options.address.udp_port),
	        .flags = (uint8_t)(flags | (til_stack_reads_virtual_cable(stack) ? TIL_HELLO_UNBATCHED : 0)),
	        .extensions = (uint8_t)til_stack_extensions(stack),
	};

	til_stack_send_mad(stack, to, receiver_qp_num, (unsigned)til_random(&stack->random_state),
	                   (const uint8_t *)&hello);
}

bool til_hello_is_valid(const struct til_hello *hello)
{
	return hello->class_version == HELLO_VERSION && be32toh(hello->magic) == HELLO_MAGIC &&
	       be16toh(hello->udp_port) == til_slot_port(be32toh(hello->sender_qp_num));
}

uint32_t til_sharing_datagram_mtu(struct til_stack *stack, const struct til_address *peer)
{
	uint32_t mtu = TIL_MAX_PATH_MTU;

	for (uint64_t rest = til_net_links_to(stack, peer); rest; rest &= rest - 1)
		while (mtu && til_ip_packet_size(stack->ipv4, mtu) > stack->links[__builtin_ctzll(rest)]->options.mtu)
			mtu /= 2;
	return mtu;
}

/* Until it is known which port is right, both get the datagram. Waiting for an answer would delay a NIC's. */
static int send_to_other_host(struct til_stack *stack, struct til_datagram *datagram, const void *payload,
                              uint32_t backlog)
{
	struct til_destination *destination = find_or_add(stack, datagram->peer.ip, datagram->qp_num);
	int error = til_datagram_send(stack, datagram, payload, backlog);

	if (error || destination->udp_port)
		return error;
	datagram->peer.udp_port = til_slot_port(datagram->qp_num);
	if (stack->now_ns >= destination->hello_due_ns) {
		til_hello_send(stack, &datagram->peer, datagram->source_qp_num, datagram->qp_num, 0);
		destination->hellos += destination->hellos <= MOST_UNANSWERED_HELLOS;
		destination->hello_due_ns =
		        stack->now_ns +
		        (destination->hellos <= MOST_UNANSWERED_HELLOS ? HELLO_INTERVAL_NS : LATE_HELLO_INTERVAL_NS);
	}
	if (destination->hellos <= MOST_UNANSWERED_HELLOS && datagram->peer.udp_port != TIL_ROCE_UDP_PORT)
		til_datagram_send(stack, datagram, payload, UINT32_MAX);
	return 0;
}

int til_sharing_send_datagram(struct til_stack *stack, struct til_datagram *datagram, const void *payload,
                              uint32_t backlog)
{
	const struct til_destination *known = find(stack, datagram->peer.ip, datagram->qp_num);

	datagram->unbatched = !known || !known->udp_port || known->unbatched;

	int error = til_shares_address(stack, &datagram->peer) ? til_datagram_send(stack, datagram, payload, backlog)
	                                                       : send_to_other_host(stack, datagram, payload, backlog);

	if (error != -ENETUNREACH)
		return error;
	til_counter_add(&stack->counters.drop_no_neighbour, 1);
	return 0;
}

void til_sharing_note_owner(struct til_stack *stack, const struct til_address *owner, uint32_t qp_num, bool unbatched)
{
	if (!stack->options.sharing || qp_num <= TIL_CM_QPN)
		return;

	struct til_destination *destination = find_or_add(stack, owner->ip, qp_num);

	destination->udp_port = owner->udp_port;
	destination->unbatched = unbatched;
}

bool til_sharing_is_unbatched(const struct til_stack *stack, const struct til_address *peer, uint32_t qp_num)
{
	const struct til_destination *known = find(stack, peer->ip, qp_num);

	return known && known->unbatched;
}
