/**
 * @file The protocol, free of I/O: frames and the time go in, frames come out.
 *
 * This is the side that a driver sees, the engine or a simulator. A stack is one lcore's share of an endpoint.
 * It reads no clock, makes no system call and allocates nothing per packet.
 */
#ifndef TILLITE_STACK_H
#define TILLITE_STACK_H

#include <tillite/address.h>

#define TIL_MAX_LINKS 64
#define TIL_MAX_LCORES 64
/** So many low bits of a queue-pair number, and of a tillite peer's UDP source port, name the lcore. */
#define TIL_LCORE_BITS 6
/** How many processes can share one address. The one in slot n has UDP port 4791 + n. */
#define TIL_MAX_SLOTS 64
/** The largest frame: a 4096-byte payload over IPv6 with a VLAN tag. */
#define TIL_MAX_FRAME 4198
/** In til_frame.owner: every other lcore needs a copy, as of a neighbour's answer. */
#define TIL_OWNER_ALL 0xffff
/** In til_frame.owner, from the driver of a socket link: the frame's ICRC is wrong. */
#define TIL_OWNER_DAMAGED 0xfffe
/** A bit of til_frame.owner, to the driver of a socket link: the peer cannot take this frame merged with others. */
#define TIL_OWNER_UNBATCHED 0x80

TIL_BEGIN_DECLS

struct til_stack;

/**
 * The driver of a stack whose IP address other processes share, as til_engine_options.shares_address describes.
 * None of these may block. A service is a port space (see cm.h) in the high half, and a port in the low.
 */
struct til_sharing_ops {
	/** Start on a point-to-point link to @p peer. til_stack_link_up() or til_stack_link_refused() follows later. */
	void (*request_link)(void *context, const struct til_address *peer);
	/** @return A handle for release_service(), or -EADDRINUSE if any process has the service. */
	int (*reserve_service)(void *context, uint32_t service);
	/** Let find_service() find a reserved service. @return Another such handle, or a negative errno. */
	int (*announce_service)(void *context, uint32_t service);
	void (*release_service)(void *context, int handle);
	/** The UDP port of the process that has announced @p service, or 0. */
	uint16_t (*find_service)(void *context, uint32_t service);
};

/** Zero means the default for every member after the address. */
struct til_stack_options {
	size_t size; /**< sizeof(struct til_stack_options). */
	struct til_address address;
	uint64_t seed; /**< For queue-pair numbers, first PSNs and keys. The engine draws it from the kernel. */
	uint16_t lcore;
	uint16_t lcore_count;
	uint8_t dscp;
	bool no_ecn;
	bool plain_rc;            /**< Offer no extension to tillite peers: go-back-N only. */
	uint64_t peer_timeout_ns; /**< How long a tillite peer may stay silent before its connection fails. */
	/** Told when a connection fails or cannot be made, unless by request or with its point-to-point link. */
	void (*on_failure)(void *context);
	void *failure_context;
	const struct til_sharing_ops *sharing; /**< It needs one lcore, and the UDP port of a slot. */
	void *sharing_context;
};

struct til_icmp_error {
	struct til_address peer; /**< Where the packet was going. */
	struct til_address from;
	uint8_t type; /**< As in ICMP or ICMPv6. */
	uint8_t code;
	uint32_t mtu;    /**< If the packet was too large. */
	bool translated; /**< No ICMP: the peer itself says that the packet's addresses were changed on the way. */
};

/**
 * The driver of a socket link, which carries frames through the kernel's UDP sockets. The kernel finds the way to any
 * peer, and long runs of frames to one peer are cheapest to send. The driver checks the ICRC of what it receives, and
 * computes that of each frame with an external payload. Its reads_in_place(), if any, must accept all memory.
 * The stack calls these, with til_link_options.context, only to connect and to diagnose.
 */
struct til_socket_ops {
	/** The UDP source port for frames to that lcore of any peer. */
	uint16_t (*source_port)(void *context, unsigned peer_lcore);
	/** The largest IP packet that is known to reach @p peer. */
	uint32_t (*mtu_to)(void *context, const struct til_address *peer);
	/** Take the next error that has come back. @return false if there is none. */
	bool (*read_error)(void *context, struct til_icmp_error *error);
};

/** What the driver moves frames over: a port's queue, or a simulated cable. */
struct til_link_options {
	size_t size; /**< sizeof(struct til_link_options). */
	uint8_t mac[6];
	uint16_t vlan; /**< 0 for untagged. */
	uint32_t mtu;  /**< The largest IP packet. */
	/** A shared link serves every peer that has no link of its own; several of them back each other up. */
	uint8_t prefix_length;
	uint8_t gateway[16]; /**< All zeros for none. */
	/** A point-to-point link joins two tillite ends, loses nothing while it is up and needs no neighbour. */
	bool point_to_point;
	struct til_address peer;
	uint8_t peer_mac[6];
	uint64_t bits_per_second; /**< 0 if unknown, or if the link is software and its delays are the scheduler's. */
	/** Optional: whether the device can read a large payload where it lies, as @ref til_frame.external. */
	bool (*reads_in_place)(void *context, const void *payload, size_t length);
	void *context;
	bool kernel_answers;  /**< The kernel has the address too: leave ARP requests and echoes to it. */
	bool driver_resolves; /**< No ARP or ICMP crosses the link: next hops come as in neighbour.h. */
	const struct til_socket_ops *sockets; /**< NULL unless it is a socket link. */
	/** How much payload can wait to be received, or 0 if unknown. Tillite peers keep their windows within it. */
	uint64_t receive_bytes;
};

struct til_frame {
	uint8_t *data;
	uint16_t length;
	uint16_t owner; /**< The lcore that it is for: another of this endpoint if received, the peer's if sent. */
	/**
	 * Of a frame to send, unless 0: @ref data holds @ref length bytes of headers and then the 4 of the ICRC, and on
	 * the wire this many bytes at @ref external come between them.
	 */
	uint16_t external_length;
	const void *external;
};

TIL_API int til_stack_create(const struct til_stack_options *options, struct til_stack **stack);
/** Also frees every object still on the stack. */
TIL_API void til_stack_destroy(struct til_stack *stack);

/** Add link number @p link, below TIL_MAX_LINKS, or bring it back. */
TIL_API int til_stack_link_up(struct til_stack *stack, unsigned link, const struct til_link_options *options);
/**
 * Its connections move to another link that reaches their peer. Those of a point-to-point link fail with @p why.
 * Others that find no link in time give it too, so for a shared link that only lost its carrier pass NULL.
 */
TIL_API void til_stack_link_down(struct til_stack *stack, unsigned link, const char *why);
/** No link to @p peer will come of til_sharing_ops.request_link(). What waits for one fails with @p why. */
TIL_API void til_stack_link_refused(struct til_stack *stack, const struct til_address *peer, const char *why);
/** Have payloads for @p link stored past the cache (til_icrc_seal_stream()), or not, as it starts. */
TIL_API void til_stack_link_bypass_cache(struct til_stack *stack, unsigned link, bool bypass);

/**
 * Process up to 64 frames from @p link, running sinks and handlers. The frames are only read, and not kept.
 * @return A mask of the frames that are for another lcore. The driver must hand each to its @ref til_frame.owner.
 */
TIL_API uint64_t til_stack_receive(struct til_stack *stack, unsigned link, struct til_frame *frames, unsigned n,
                                   uint64_t now_ns);
/** Fire the timers that are due. One comparison when none is. */
TIL_API void til_stack_advance(struct til_stack *stack, uint64_t now_ns);
/** No timer is due before this time. TIL_NEVER if none is set. */
TIL_API uint64_t til_stack_next_deadline(const struct til_stack *stack);
/** A mask of the links that have frames to send. */
TIL_API uint64_t til_stack_links_ready(const struct til_stack *stack);
/** Whether a datagram that has completed still waits for a link or a neighbour's address. */
TIL_API bool til_stack_holds_datagrams(const struct til_stack *stack);
/** Build up to @p n frames for @p link in the caller's buffers, each of TIL_MAX_FRAME bytes. @return How many. */
TIL_API unsigned til_stack_transmit(struct til_stack *stack, unsigned link, struct til_frame *frames, unsigned n,
                                    uint64_t now_ns);

TIL_END_DECLS

#endif
