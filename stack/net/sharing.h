/*
 * Processes that share one IP address. The one in slot n has UDP port 4791 + n, and n is in the low bits of its
 * queue-pair numbers. On this host that settles where a queue pair is. Another host may be an RDMA NIC, whose numbers
 * are arbitrary, so it is sent to on port 4791 unless a hello to the slot's port is answered.
 */
#ifndef TIL_NET_SHARING_H
#define TIL_NET_SHARING_H

#include "net/datagram.h"

/* A vendor's management class, with the method Send, which other stacks drop in silence. */
#define TIL_HELLO_CLASS 0x09

enum til_hello_flags {
	TIL_HELLO_ANSWER = 1 << 0,
	TIL_HELLO_CONNECTED = 1 << 1, /* The sender's queue pair is connected to the receiver's. */
	TIL_HELLO_UNBATCHED = 1 << 2, /* The sender cannot take merged datagrams. */
};

/* A management datagram with which a queue pair introduces itself. Only the owner of @receiver_qp_num answers. */
struct til_hello {
	uint8_t base_version, management_class, class_version, method;
	uint8_t unused_header[20];
	uint32_t magic;
	uint32_t sender_qp_num, receiver_qp_num;
	uint16_t udp_port; /* The sender's. */
	uint8_t flags;
	uint8_t extensions;
	uint8_t unused[216];
} TIL_WIRE;

_Static_assert(sizeof(struct til_hello) == TIL_MAD_SIZE, "a MAD has a fixed size");

static inline uint16_t til_slot_port(uint32_t qp_num)
{
	return (uint16_t)(TIL_ROCE_UDP_PORT + qp_num % TIL_MAX_SLOTS);
}

static inline bool til_is_slot_port(unsigned udp_port)
{
	return udp_port - TIL_ROCE_UDP_PORT < TIL_MAX_SLOTS;
}

/* Whether the stack is to find the peer's process itself. */
static inline bool til_is_named_by_gid(const struct til_stack *stack, const struct til_address *peer)
{
	return stack->options.sharing && !peer->udp_port;
}

/* Whether @peer shares the stack's address, so that only a point-to-point link reaches it. */
static inline bool til_shares_address(const struct til_stack *stack, const struct til_address *peer)
{
	return stack->options.sharing && !memcmp(peer->ip, stack->options.address.ip, sizeof(peer->ip));
}

/* Set stack->destinations, if the stack shares its address. Returns 0 or a til_fail() code. */
int til_sharing_create(struct til_stack *stack);
/* Where to send first for queue pair @qp_num at @gid. An unset or loopback address stands for this host. */
struct til_address til_sharing_locate(const struct til_stack *stack, const struct til_address *gid, uint32_t qp_num);
/* Have the driver make a link to @peer, which shares the address. */
void til_sharing_request_link(struct til_stack *stack, const struct til_address *peer);

void til_hello_send(struct til_stack *stack, const struct til_address *to, uint32_t sender_qp_num,
                    uint32_t receiver_qp_num, unsigned flags);
bool til_hello_is_valid(const struct til_hello *hello);

/* The longest datagram that the links towards @peer carry. Unlike til_stack_path_mtu(), it makes no system call. */
uint32_t til_sharing_datagram_mtu(struct til_stack *stack, const struct til_address *peer);
/* As til_datagram_send(), to a peer from til_sharing_locate(). A datagram that has no route is dropped. */
int til_sharing_send_datagram(struct til_stack *stack, struct til_datagram *datagram, const void *payload,
                              uint32_t backlog);
/* A hello or the connection manager has shown that tillite's endpoint @owner has queue pair @qp_num. */
void til_sharing_note_owner(struct til_stack *stack, const struct til_address *owner, uint32_t qp_num, bool unbatched);
/* Whether that was noted, with @unbatched. */
bool til_sharing_is_unbatched(const struct til_stack *stack, const struct til_address *peer, uint32_t qp_num);

#endif
