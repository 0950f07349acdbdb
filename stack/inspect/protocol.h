/* What passes between a process and a reader that attaches to it. Both are on one host. */
#ifndef TILLITE_INSPECT_PROTOCOL_H
#define TILLITE_INSPECT_PROTOCOL_H

#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <tillite/attach.h>
#include <tillite/stack.h>

enum {
	ATTACH_VERSION = 1,
	ATTACH_MAX_FILTER = 512, /* Instructions. */
	CAPTURE_LEAST_BYTES = 1 << 16,
	CAPTURE_MOST_BYTES = 1 << 30,
};

enum attach_question {
	ATTACH_FIGURES = 1,
	ATTACH_CAPTURE
};

struct attach_request {
	uint32_t version;
	uint32_t question;
	uint32_t snap_length;
	uint32_t ring_bytes;
	uint32_t filter_length;
	uint32_t unused;
	uint64_t filter[ATTACH_MAX_FILTER]; /* Each a struct bpf_insn. */
};

/* Followed by the figures or the error's message. A capture's rings come with it as a descriptor. */
struct attach_reply {
	int32_t error;
	uint32_t lcores;
	uint64_t length;
};

/* One lcore's frames, in memory shared with the reader. A record may run past the ring's end, into slack. */
struct capture_ring {
	_Alignas(64) _Atomic uint64_t written;
	_Atomic uint64_t dropped;
	_Alignas(64) _Atomic uint64_t taken;
	_Alignas(64) uint8_t records[];
};

struct capture_record {
	uint64_t time_ns;
	uint32_t captured_length;
	uint32_t length;
	uint8_t data[];
};

static inline size_t capture_record_bytes(size_t captured_length)
{
	return (sizeof(struct capture_record) + captured_length + 63) & ~(size_t)63;
}

static inline size_t capture_ring_stride(size_t ring_bytes)
{
	return sizeof(struct capture_ring) + ring_bytes + capture_record_bytes(TIL_MAX_FRAME);
}

static inline struct capture_ring *capture_ring_at(void *rings, size_t ring_bytes, unsigned lcore)
{
	return (struct capture_ring *)((char *)rings + lcore * capture_ring_stride(ring_bytes));
}

/* An abstract name, which the kernel removes when the process dies, however it dies. */
socklen_t attach_socket_name(const struct til_process *process, struct sockaddr_un *name);
/* Send @p request and read the reply's head. @return The connection, or an error. @p passed is -1 if none came. */
int attach_ask(const struct til_process *process, const struct attach_request *request, struct attach_reply *reply,
               int *passed);

#endif
